"""Device queues: a DTensor of iterators, one on each device, that yield what Python puts in."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from .. import _tf
from .._tf.queues import Queue, put_all
from ..core.once import once
from ..mesh import meshes

Slices = list[list[tf.Tensor]]  # a tensor for each leaf and local device

# DTensor lets 8 calls be pending, so unread queues behind this many were left by a failed call.
_MOST_PENDING = 10


class DeviceQueues:
    """Serves one call at a time, so a call that fails halfway cannot shift a device's batches.

    A read on a device takes its next turn, which names the queue to read: that of its slices, or
    a closed one. With `asks`, the first device requests each batch, for loops and branches.
    """

    def __init__(self, layouts: Sequence[Any], dtypes: Sequence[tf.DType], asks: bool) -> None:
        self.mesh, self._dtypes = layouts[0].mesh, dtypes
        # Left to a call that outlasted Ctrl-C.
        self.abandoned = False
        self._devices = devices = meshes.device_names(self.mesh)
        self._slices = [Queue(device, dtypes) for device in devices]
        self._turns = [Queue(device, [tf.resource]) for device in devices]
        self._ends = [_closed(device, *dtypes) for device in devices]
        self._requests = Queue(devices[0], [tf.resource]) if asks else None
        self._listening = False
        self.resource, self._iterators = _tf.queues.new_iterators(self.mesh, devices, dtypes)
        _tf.dtensor.set_element_layouts(self.resource, list(layouts))
        self.reset()

    def put(self, slices: Slices | None) -> None:
        """Gives each device its slices of one batch, or with None the end of the epoch."""
        if slices is None:
            put_all(self._turns_at(self._ends))
        else:
            own = zip(self._slices, zip(*slices, strict=True), strict=True)
            put_all([*own, *self._turns_at(self._slices)])

    def put_failure(self) -> None:
        """Makes a read fail, on a queue of another type."""
        put_all(self._turns_at([_closed(device, tf.resource) for device in self._devices]))

    def _turns_at(self, queues: list[Queue]) -> list[tuple[Queue, list[tf.Tensor]]]:
        return [(turns, [queue.handle]) for turns, queue in zip(self._turns, queues, strict=True)]

    def requests(self) -> Iterator[Any]:
        """Blocks for each batch that the function wants, until `hang_up`."""
        requests, self._listening = self._requests, True
        assert requests
        return iter(lambda: bool(requests.get() and self._listening), False)

    def hang_up(self) -> None:
        assert self._requests
        self._listening = False
        put_all([(self._requests, [self._requests.handle])])

    @property
    def drained(self) -> bool:
        """Whether every device has taken all it was given."""
        return not any(queue.size() for queue in (*self._turns, *self._slices))

    def reset(self) -> None:
        """Empties the queues after a failed call. Nothing may be pending."""
        for queue in filter(None, (*self._turns, *self._slices, self._requests)):
            queue.clear()
        # An iterator that was cancelled stays so.
        for index, (iterator, turns) in enumerate(zip(self._iterators, self._turns, strict=True)):
            requests = None if index else self._requests
            _tf.queues.start_iterator(iterator, self._dtypes, turns, requests)


@once
def _closed(device: str, *dtypes: tf.DType) -> Queue:
    return Queue(device, dtypes, closed=True)


class QueuePool:
    """Device queues for one kind of batch. They belong to no iterator, and are made on demand."""

    def __init__(self, layouts: Sequence[Any], dtypes: Sequence[tf.DType], asks: bool) -> None:
        self._arguments = layouts, dtypes, asks
        self._used: collections.deque[DeviceQueues] = collections.deque()
        # A function of its own for each pool, since DTensor compiles for the first layouts it sees.
        self._reader = once(
            lambda shapes: tf.function(
                lambda resource: tf.raw_ops.IteratorGetNext(
                    iterator=resource, output_types=dtypes, output_shapes=shapes
                ),
                autograph=False,
            ).get_concrete_function(tf.TensorSpec([], tf.resource))
        )

    def take(self) -> DeviceQueues:
        try:
            queues = self._used.popleft()
        except IndexError:
            return DeviceQueues(*self._arguments)
        if queues.drained:
            return queues
        if len(self._used) < _MOST_PENDING:
            self._used.appendleft(queues)
            return DeviceQueues(*self._arguments)
        _tf.dtensor.wait_for_devices()
        if not queues.drained:
            queues.reset()
        return queues

    def give_back(self, queues: DeviceQueues) -> None:
        if not queues.abandoned:
            self._used.append(queues)

    def pack(self, tensors: list[tf.Tensor]) -> tf.Tensor:
        """For a pool of one leaf: its DTensor, also where `dtensor.pack` refuses the dtype."""
        (layout,), _, _ = self._arguments
        shape = tuple(size * layout.num_shards(axis) for axis, size in enumerate(tensors[0].shape))
        read, queues = self._reader((shape,)), self.take()
        try:
            queues.put([tensors])
            return read(queues.resource)[0]
        finally:
            self.give_back(queues)


@once
def pool_for(layouts: tuple[str, ...], dtypes: tuple[tf.DType, ...], asks: bool) -> QueuePool:
    """Pools outlive datasets, because TensorFlow never frees the kernel that made a queue."""
    given = map(tf.experimental.dtensor.Layout.from_string, layouts)
    return QueuePool([meshes.queued_layout(layout) for layout in given], dtypes, asks)
