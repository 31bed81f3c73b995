"""The service route that gives the same batches as reading directly.

One job runs epoch after epoch, so that shuffles and caches go on as they do in this process. An
epoch that does not follow the last one needs a new job, which first runs through the earlier ones.
"""

import dataclasses
import functools
import secrets
import threading
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from .... import _tf
from ....config.service import TFDataServiceConfig
from ....core import background
from ....core.errors import InputError
from ....core.types import INFINITE, Array, Json
from ....sharding.assignment import Assignment
from ....state.format import Saved
from ...base import Chunk
from .. import traits
from ..batching import Batching
from ..reader import Batches
from .connection import Link, stamped
from .reader import ServiceReader

# Each epoch ends in this many markers, so that the service's read-ahead stays out of the next.
_END_MARKERS = 8


@dataclasses.dataclass
class _Job:
    stamp: int = dataclasses.field(default_factory=lambda: secrets.randbits(62))
    batches: Batches | None = None
    run: int | None = None
    serial: int = 0
    markers_left: int = 0

    @property
    def dataset_id(self) -> str:
        return f"{self.stamp:x}"


class StaticRoute:
    def __init__(
        self,
        config: TFDataServiceConfig,
        assignment: Assignment,
        batching: Batching,
        batches: tf.data.Dataset,
        root: _tf.stages.Stage,
    ) -> None:
        self.link = Link(config, traits.may_run_python(root))
        self.batching = batching
        self.timeout = assignment.timeout
        self.idle: dict[int, _Job] = {}  # at most one job, by the epoch it stands before
        self._registering = threading.Lock()
        self._batches = _tf.data.optimized(batches)
        self._warm_up = _batches_to_pass_an_epoch(root, assignment.num_clients > 1)

    def open(
        self, epoch: int, saved: Saved | None, to_chunk: Callable[[list[Array]], Chunk], facts: Json
    ) -> ServiceReader:
        reader = _Reader(self, self.idle.pop(epoch, _Job()), epoch, to_chunk, facts)
        if saved:
            try:
                reader.replay(saved, reader.fetch_by_deadline)
            except BaseException:
                reader.close()
                raise
        return reader

    def start(self, job: _Job, first: int) -> Batches:
        """A new job that begins with epoch `first`."""
        with self._registering:
            dataset, settings = self._epochs
            settings.assign([first if self._warm_up else 0, job.stamp])
            name = f"{self.link.config.job_name}-{job.dataset_id}"
            return Batches(self.link.job(dataset, job.dataset_id, name, dynamic=False))

    @functools.cached_property
    def _epochs(self) -> tuple[tf.data.Dataset, tf.Variable]:
        """Flat tuples: the batch, whether it is only an end marker, and the stamp.

        Registering copies the variable, so one trace serves all jobs. Traces are never freed.
        """
        batches, settings = self._batches, tf.Variable([0, 0], dtype=tf.int64, trainable=False)
        blank = tuple(tf.zeros([0] * spec.shape.rank, spec.dtype) for spec in batches.element_spec)
        marked = batches.map(lambda *batch: (*batch, False))
        markers = tf.data.Dataset.from_tensors((*blank, True))

        @tf.autograph.experimental.do_not_convert
        def epoch(number: tf.Tensor) -> tf.data.Dataset:
            real = number >= settings[0]
            part = marked.take(tf.where(real, np.int64(-1), np.int64(self._warm_up)))
            return part.concatenate(markers.repeat(_END_MARKERS)).filter(lambda *_: real)

        epochs = stamped(tf.data.Dataset.range(2**62).flat_map(epoch), lambda: [settings[1]])
        return epochs.with_options(batches.options()), settings

    def close(self) -> None:
        self.retire_idle()
        self.link.close()

    def retire_idle(self) -> None:
        while self.idle:
            _, job = self.idle.popitem()
            if job.batches:
                job.batches.discard()


def _batches_to_pass_an_epoch(root: _tf.stages.Stage, shared: bool) -> int:
    """How much of an earlier epoch must be read to move its seeds on; -1 is all of it."""
    stages = list(root.walk())
    hidden = any(stage.hidden_shuffles for stage in stages)
    if not hidden and not any(s.reseeds and (shared or any(s.seeds)) for s in stages):
        return 0
    kinds = {stage.kind for stage in stages}
    endless = int(root.dataset.cardinality()) == INFINITE or (
        "Take" not in kinds and any(s.kind == "Repeat" and s.count < 0 for s in stages)
    )
    return -1 if (hidden or kinds & {"Repeat", "Concatenate", "Cache"}) and not endless else 1


class _Reader(ServiceReader):
    def __init__(
        self,
        route: StaticRoute,
        job: _Job,
        epoch: int,
        to_chunk: Callable[[list[Array]], Chunk],
        facts: Json,
    ) -> None:
        super().__init__(route.link, to_chunk, facts)
        self._route = route
        self._job = job
        self._epoch = epoch
        self._at_end = False
        self.batches, job.batches = job.batches, None
        self.dataset_id = job.dataset_id

    def connect(self) -> Batches:
        return self._route.start(self._job, self._epoch)

    def receive(self, batches: Batches) -> list[Array] | None:
        job = self._job
        while True:
            if (tensors := batches.next()) is None:
                raise self.lose(f"the job ended in the middle of epoch {self._epoch}")
            stamp, run, serial = _tf.eager.view(tensors[-1]).tolist()
            if stamp != job.stamp:
                raise self.lose("a batch of another dataset arrived")
            job.run = job.run or run
            if run != job.run:
                # Another worker in this process, which makes everything again; or ours anew.
                if serial or self.link.knows(self.dataset_id):
                    continue
                raise self.lose("the worker has started again")
            if serial != job.serial:
                raise self.lose(f"batch {serial} arrived where {job.serial} was due")
            job.serial += 1
            if job.markers_left:
                job.markers_left -= 1
            elif _tf.eager.view(tensors[-2]):
                job.markers_left, self._at_end = _END_MARKERS - 1, True
                return None
            else:
                return self._route.batching.arrays(tensors[:-2])

    def fetch_by_deadline(self) -> list[Array] | None:
        """For reading again up to a position, which the training thread waits for."""
        fetching = background.start(self.fetch)
        if not background.finishes(fetching, self._route.timeout):
            raise InputError(
                f"Gave up after timeout={self._route.timeout:g} s of waiting for {self.link.name}."
            )
        return fetching.result()

    def finish(self) -> None:
        if self._at_end:
            self._job.batches, self.batches = self.batches, None
            self._route.retire_idle()
            self._route.idle[self._epoch + 1] = self._job
