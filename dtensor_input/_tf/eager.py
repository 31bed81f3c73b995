"""Tensors and eager ops."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import cancellation, context, core
from tensorflow.python.framework import ops

from ..core.once import once
from ..core.types import Array

Cancellation: TypeAlias = cancellation.CancellationManager

# Tensors and eager ops. These skip TensorFlow's Python wrappers, which cost more than the ops, and
# name their device, so that `dtensor.default_mesh` does not reach them.


@once
def _handle() -> Any:
    context.ensure_initialized()
    return context.context()._handle


@once
def host_device() -> str:
    _handle()
    return f"{context.context().host_address_space()}/device:CPU:0"


def on_host() -> Any:
    """The scope of all host work, which a visible GPU or `dtensor.default_mesh` would take.

    It holds for one thread.
    """
    return tf.device(host_device())


def alias(array: Array) -> tf.Tensor:
    """A tensor on `array`'s memory if that is writable, contiguous and aligned, else a copy.

    Unlike a DLPack tensor it is freed without the GIL, which DTensor's threads must never need.
    """
    return ops.EagerTensor(array, host_device(), None if array.size else _dtype_enum(array))


def alias_alike(arrays: Sequence[Array]) -> list[tf.Tensor]:
    """`alias` of each of these arrays of one shape and dtype."""
    device, dtype = host_device(), None if arrays[0].size else _dtype_enum(arrays[0])
    return [ops.EagerTensor(array, device, dtype) for array in arrays]


def _dtype_enum(array: Array) -> int:
    return tf.as_dtype(array.dtype).as_datatype_enum


def view(tensor: tf.Tensor) -> Array:
    """A host tensor's values, without a copy."""
    return tensor._numpy()


def bind_op(
    name: str, device: str, inputs: Sequence[tf.Tensor], outputs: int = 0, **attrs: Any
) -> Callable[..., list[tf.Tensor]]:
    """An eager op, ready to be run many times, each time with an optional `Cancellation`."""
    arguments = (_handle(), device, name, list(inputs), tuple(itertools.chain(*attrs.items())))

    def run(cancel: Cancellation | None = None) -> list[tf.Tensor]:
        try:
            if cancel is None:
                return pywrap_tfe.TFE_Py_Execute(*arguments, outputs)
            return pywrap_tfe.TFE_Py_ExecuteCancelable(*arguments, cancel._impl, outputs)
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None

    return run


def copy_to_gpu(tensor: tf.Tensor, device: str) -> tf.Tensor:
    """Copies on the caller's thread, and unlike `dtensor.pack` without holding the GIL."""
    dtype = tensor.dtype.as_datatype_enum
    # The kernel of Identity would leave int32 on the host, for `pack` to copy.
    if tensor.dtype == tf.int32:
        return bind_op("Bitcast", device, [tensor], 1, T=dtype, type=dtype)()[0]
    return bind_op("Identity", device, [tensor], 1, T=dtype)()[0]


@once
def _next_function(dtypes: tuple[tf.DType, ...], count: int) -> Any:
    @tf.function(input_signature=[tf.TensorSpec([], tf.resource)], autograph=False)
    def read(iterator: tf.Tensor) -> list[list[tf.Tensor]]:
        shapes = [None] * len(dtypes)
        return [
            tf.raw_ops.IteratorGetNextSync(
                iterator=iterator, output_types=dtypes, output_shapes=shapes
            )
            for _ in range(count)
        ]

    with tf.init_scope():
        return read.get_concrete_function()


def bind_next(iterator: tf.data.Iterator, count: int) -> Callable[..., list[tf.Tensor]]:
    """Reads `count` flat tuples, end to end. It may run beside the user's own ops.

    As a bare op, its end or error would abort the rendezvous that all threads' bare ops share.
    """
    dtypes = tuple(spec.dtype for spec in iterator.element_spec)
    return bind_op(
        _next_function(dtypes, count).name,
        host_device(),
        [iterator._iterator_resource],
        len(dtypes) * count,
        executor_type="SINGLE_THREADED_EXECUTOR",
    )
