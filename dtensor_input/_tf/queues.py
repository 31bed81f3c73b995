"""Queues and iterators on a mesh's devices, made of the few ops that GPUs have kernels for."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe

from ..core.once import once
from . import data, dtensor, eager

_ops = tf.raw_ops
_RESOURCE = tf.TensorSpec([], tf.resource)
_serials = itertools.count()


class Queue:
    """An unbounded queue of tuples. `tf.queue.FIFOQueue` would put it on the host."""

    def __init__(self, device: str, dtypes: Sequence[tf.DType], closed: bool = False) -> None:
        self._device, self._dtypes = device, [dtype.as_datatype_enum for dtype in dtypes]
        with tf.device(device):
            name = f"dtensor_input_{next(_serials)}"
            self.handle = _ops.FIFOQueueV2(component_types=dtypes, shared_name=name)
            if closed:
                _ops.QueueCloseV2(handle=self.handle)
        self._size = eager.bind_op("QueueSizeV2", device, [self.handle], 1)
        self.get = eager.bind_op(
            "QueueDequeueV2", device, [self.handle], len(dtypes), component_types=self._dtypes
        )

    def size(self) -> int:
        return int(eager.view(self._size()[0]))

    def clear(self) -> None:
        for _ in range(self.size()):
            self.get()


def put_all(items: Iterable[tuple[Queue, Sequence[tf.Tensor]]]) -> None:
    """No bytecode runs between the puts, so Ctrl-C cannot part them."""
    calls = [
        (
            eager._handle(),
            queue._device,
            "QueueEnqueueV2",
            [queue.handle, *(_moved(tensor, queue._device) for tensor in tensors)],
            ("Tcomponents", queue._dtypes, "timeout_ms", -1),
            0,
        )
        for queue, tensors in items
    ]
    collections.deque(itertools.starmap(pywrap_tfe.TFE_Py_Execute, calls), 0)


def _moved(tensor: tf.Tensor, device: str) -> tf.Tensor:
    # Between CPU devices this shares the memory. Left to the op, the move would go through a
    # rendezvous that any thread's failing op aborts.
    on_cpu = "CPU:" in device and tensor.dtype is not tf.resource
    return tensor._copy_to_device(device) if on_cpu else tensor


def new_iterators(mesh: Any, devices: list[str], dtypes: Sequence[tf.DType]) -> tuple[Any, Any]:
    """An iterator on each of the mesh's local `devices`: as one DTensor, and as a list."""

    def new() -> tf.Tensor:
        return _ops.AnonymousIteratorV3(output_types=dtypes, output_shapes=[None] * len(dtypes))

    if mesh.device_type() == "CPU":
        parts = []
        for device in devices:
            with tf.device(device):
                parts.append(new())
        return dtensor.packer(tf.experimental.dtensor.Layout([], mesh))(parts), parts
    # A resource cannot be packed onto GPUs, so DTensor itself must run the op on each of them.
    os.environ.setdefault("DTENSOR_ENABLE_REPLICATED_SPMD_AS_DEFAULT_TF.ANONYMOUSITERATORV3", "1")
    with tf.experimental.dtensor.default_mesh(mesh):
        packed = new()
    dtensor.wait_for_devices()  # `unpack` would wait with the GIL held
    return packed, tf.experimental.dtensor.unpack(packed)


@once
def _traced(call: Callable[..., Any], resources: int, *arguments: Any) -> Any:
    function = tf.function(
        lambda *handles: call(*arguments, *handles),
        autograph=False,
        experimental_attributes={"experimental_ints_on_device": True},
    )
    with tf.device(None):
        return function.get_concrete_function(*[_RESOURCE] * resources)


def _follow(dtypes: tuple[tf.DType, ...], turns: tf.Tensor, requests: Any = None) -> Any:
    asked = [] if requests is None else [_ops.QueueEnqueueV2(handle=requests, components=[turns])]
    with tf.control_dependencies(asked):
        (queue,) = _ops.QueueDequeueV2(handle=turns, component_types=[tf.resource])
    return _ops.QueueDequeueV2(handle=queue, component_types=dtypes)


def start_iterator(
    iterator: tf.Tensor, dtypes: Sequence[tf.DType], turns: Queue, requests: Queue | None
) -> None:
    """Has each read take a queue from `turns`, and yield that queue's next item.

    A closed queue ends that one read, and no other. Each read first puts a note in `requests`.
    """
    same = _traced(tf.identity, 1)
    others = [requests.handle] if requests else []
    spec = {"output_types": dtypes, "output_shapes": [None] * len(dtypes)}
    mapped = _ops.MapDataset if "CPU:" in turns._device else _ops.ExperimentalMapDataset
    with tf.device(turns._device):
        endless = _ops.GeneratorDataset(
            init_func_other_args=[turns.handle],
            next_func_other_args=[],
            finalize_func_other_args=[],
            init_func=same,
            next_func=same,
            finalize_func=same,
            output_types=[tf.resource],
            output_shapes=[[]],
        )
        dataset = mapped(
            input_dataset=endless,
            other_arguments=others,
            f=_traced(_follow, 1 + len(others), tuple(dtypes)),
            use_inter_op_parallelism=False,
            preserve_cardinality=False,
            **spec,
        )
        options = data.plain_options()._to_proto().SerializeToString()
        dataset = _ops.OptionsDataset(input_dataset=dataset, serialized_options=options, **spec)
        _ops.MakeIterator(dataset=dataset, iterator=iterator)
