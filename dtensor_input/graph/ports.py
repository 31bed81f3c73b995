"""Per-device iterator resources, packed into one DTensor, that yield what Python puts in."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .. import _tf
from ..mesh import meshes
from ..mesh.plan import Plan

_DATA, _END, _FAILED = 0, 1, 2
_INT32 = [tf.int32.as_datatype_enum]
# DTensor lets 8 calls be pending, so an unfinished port behind this many was left by a failed call.
_MOST_PENDING = 10


class _Outlet:
    """One device's iterator and the queue it reads."""

    def __init__(self, device: str, dtypes: list[tf.DType], requests: Any) -> None:
        @tf.autograph.experimental.do_not_convert
        def read(_: tf.Tensor) -> tuple[tf.Tensor, ...]:
            with tf.control_dependencies([requests.enqueue(_DATA)] if requests else []):
                status, *slices = self.messages.dequeue()
            fine = tf.raw_ops.Assert(condition=status < _FAILED, data=["The input has failed."])
            with tf.control_dependencies([fine]):
                # Taking 1 item from a closed queue says "the end", for less than a branch costs.
                more = closed.dequeue_many(status)
            with tf.control_dependencies([more]):
                return tuple(map(tf.identity, slices))

        self._device = device
        with tf.device(device):
            self.messages, closed = tf.queue.FIFOQueue(-1, dtypes), _closed_queue(device)
            dataset = _tf.data.resumable_map(tf.data.Dataset.range(np.iinfo(np.int64).max), read)
            self.iterator = iter(dataset.with_options(_tf.data.plain_options()))
        self._size = _tf.eager.bind_op("QueueSizeV2", device, [self.messages.queue_ref], 1)

    def unread(self) -> int:
        return int(_tf.eager.view(self._size()[0]))

    def reset(self) -> None:
        with tf.device(self._device):
            for _ in range(self.unread()):
                self.messages.dequeue()
            # An iterator that was cancelled stays so.
            _tf.data.restart_iterator(self.iterator)


@functools.cache
def _closed_queue(device: str) -> tf.queue.FIFOQueue:
    queue = tf.queue.FIFOQueue(1, [tf.int32], [()])
    queue.close()
    return queue


class Port:
    """Serves one call at a time, so a call that fails halfway cannot shift a device's batches.

    A port that `asks` has its first device request each batch, for reads in loops and branches.
    """

    def __init__(self, layouts: Sequence[Any], specs: Sequence[tf.TensorSpec], asks: bool) -> None:
        self.mesh = layouts[0].mesh
        # Left to a call that outlasted Ctrl-C.
        self.abandoned = False
        host = tf.DeviceSpec.from_string(_tf.eager.host_device())
        self._devices = first, *others = [
            host.make_merged_spec(tf.DeviceSpec.from_string(device)).to_string()
            for device in self.mesh.local_devices()
        ]
        dtypes = [tf.int32, *(spec.dtype for spec in specs)]
        self._dtypes = [dtype.as_datatype_enum for dtype in dtypes]
        self._blank = [_tf.eager.alias(np.empty(0, spec.dtype.as_numpy_dtype)) for spec in specs]
        with tf.device(first):
            self._requests: Any = tf.queue.FIFOQueue(-1, [tf.int32], [()]) if asks else None
        self._outlets = [_Outlet(first, dtypes, self._requests)]
        self._outlets += [_Outlet(device, dtypes, None) for device in others]
        self._handles = [outlet.messages.queue_ref for outlet in self._outlets]
        self.resource = _tf.dtensor.packer(meshes.make_layout((), self.mesh))(
            [_tf.data.iterator_resource(outlet.iterator) for outlet in self._outlets]
        )
        _tf.dtensor.set_element_layouts(self.resource, list(layouts))

    def put(self, slices: list[list[tf.Tensor]] | None) -> None:
        """Gives each device its slices of one batch, or with None the end of the epoch."""
        self._put(_END if slices is None else _DATA, slices)

    def put_failure(self) -> None:
        self._put(_FAILED, None)

    def _put(self, code: int, slices: list[list[tf.Tensor]] | None) -> None:
        count = len(self._handles)
        slices = slices or [[blank] * count for blank in self._blank]
        rows = zip(
            self._handles, [_tf.eager.alias(np.array(code, np.int32))] * count, *slices, strict=True
        )
        _tf.eager.enqueue_all(self._devices, rows, self._dtypes)

    def requests(self) -> Iterator[None]:
        """Blocks for each batch that the function wants, until `hang_up`."""
        handle = self._requests.queue_ref
        take = _tf.eager.bind_op(
            "QueueDequeueV2", self._devices[0], [handle], 1, component_types=_INT32
        )
        while _tf.eager.view(take()[0]) == _DATA:
            yield

    def hang_up(self) -> None:
        _tf.eager.enqueue_all(
            self._devices[:1],
            [[self._requests.queue_ref, _tf.eager.alias(np.array(_END, np.int32))]],
            _INT32,
        )

    @property
    def drained(self) -> bool:
        """Whether every device has taken all it was given."""
        return not any(outlet.unread() for outlet in self._outlets)

    def reset(self) -> None:
        """Empties a port whose call failed. Nothing may be pending."""
        for outlet in self._outlets:
            outlet.reset()


class PortPool:
    """Ports for one kind of batch. They belong to no iterator, and are made only when needed."""

    def __init__(self, layouts: Sequence[Any], specs: Sequence[tf.TensorSpec], asks: bool) -> None:
        self._new_port = functools.partial(Port, layouts, specs, asks)
        self._used: collections.deque[Port] = collections.deque()

    def take(self) -> Port:
        try:
            port = self._used.popleft()
        except IndexError:
            return self._new_port()
        if port.drained:
            return port
        self._used.appendleft(port)
        if len(self._used) <= _MOST_PENDING:
            return self._new_port()
        _tf.dtensor.wait_for_devices()
        port = self._used.popleft()
        port.reset()
        return port

    def give_back(self, port: Port) -> None:
        if not port.abandoned:
            self._used.append(port)


_pools: dict[Any, PortPool] = {}


def pool_for(plan: Plan, asks: bool) -> PortPool:
    """Pools outlive datasets, because TensorFlow never frees the kernel that made a queue."""
    host_mesh = plan.placement.mesh.host_mesh()
    layouts = [meshes.make_layout(leaf.spec, host_mesh) for leaf in plan.outputs]
    key = (*(layout.to_string() for layout in layouts), *plan.specs, asks)
    return _pools.setdefault(key, PortPool(layouts, plan.specs, asks))
