"""What reading through the tf.data service adds to a pass, under either kind of sharding."""

import abc
import threading
from collections.abc import Callable

import tensorflow as tf

from ....core.errors import InputError
from ....core.types import Array, Json, Wait
from ...base import Chunk
from ..reader import Batches, ReplayedReader
from .connection import Link


class ServiceReader(ReplayedReader):
    def __init__(self, link: Link, to_chunk: Callable[[list[Array]], Chunk], facts: Json) -> None:
        super().__init__(to_chunk, facts)
        self.link = link
        self.batches: Batches | None = None
        self.dataset_id = ""
        self._closed = threading.Event()

    @abc.abstractmethod
    def connect(self) -> Batches:
        """Starts or joins the job."""

    @abc.abstractmethod
    def receive(self, batches: Batches) -> list[Array] | None:
        """The job's next batch, checked."""

    def fetch(self) -> list[Array] | None:
        self.wait = Wait("service", self.link.name)
        try:
            if (batches := self.batches) is None:
                self.link.connect(self._closed)
                self.batches = batches = self.connect()
            return None if self._closed.is_set() else self.receive(batches)
        except tf.errors.OpError as error:
            # Errors of the user's pipeline arrive as they are.
            if self._closed.is_set() or not self.batches or self.link.knows(self.dataset_id):
                raise
            raise self.lose(f"the dispatcher no longer knows the job ({error.message})") from None
        finally:
            self.wait = None

    def lose(self, finding: str) -> InputError:
        if not self._closed.is_set() and not self.link.knows(self.dataset_id):
            self.link.retire_worker()
        return self.link.lost(finding)

    def close(self) -> None:
        self._closed.set()
        batches, self.batches = self.batches, None
        if batches:
            batches.discard()
