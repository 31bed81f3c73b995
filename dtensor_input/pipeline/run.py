"""One pass over a dataset on one client: its position, and the training loop's waits."""

import collections
import queue
import threading
import time
import warnings
import weakref
from typing import Any

from absl import logging

from .. import _tf
from ..cluster.conversation import Conversation
from ..core.errors import InputError
from ..core.types import Json
from ..mesh import devices
from ..mesh.plan import Plan
from ..mesh.slicer import Slicer
from ..sources.base import Reader, Source
from ..state.format import Saved
from .prefetch import Prefetcher
from .stats import Stats
from .steps import Step, StepMaker

_POLL_SECONDS = 0.05
STALL_LOG_SECONDS = 10.0


class Pipeline:
    """Opens the source at once, so that a state which does not fit is refused before `start`."""

    def __init__(self, plan: Plan, source: Source, epoch: int, saved: Saved | None) -> None:
        self._plan = plan
        self._source = source
        self.epoch = epoch
        self.timeout = plan.options.timeout
        self.finished = False
        self.stats = Stats()
        self._who = f"Client {plan.placement.client}"
        self.open(saved)

    def open(self, saved: Saved | None) -> None:
        placement, source = self._plan.placement, self._source
        reads = placement.client == placement.group.clients[0] or source.repeatable
        with _tf.eager.on_host():
            self._reader = source.open(self.epoch, saved) if reads or source.elastic else None
        self.step, self.rows = (saved.step, saved.rows) if saved else (0, 0)
        self._failure: BaseException | None = None
        self._asked = False
        self._peeked: collections.deque[tuple[Step | BaseException, float]] = collections.deque()
        self._prefetcher: Prefetcher | None = None
        self._held: list[Prefetcher] = []
        dropped = f"{self._who} dropped its iterator of epoch {self.epoch} before the end. {_ALIKE}"
        self._release = weakref.finalize(self, _release, self._held, self._reader, dropped)
        self._release.atexit = False

    @property
    def readable(self) -> bool:
        return not self.finished and self._failure is None

    @property
    def started(self) -> bool:
        return self._prefetcher is not None

    def start(self, slicer: Slicer, settings: dict[str, Json]) -> None:
        placement = self._plan.placement
        conversation = None
        if len(placement.grid.clients) > 1:
            conversation = Conversation("iterator", placement.client, placement.grid.clients)
        maker = StepMaker(self._plan, slicer, self._source, self._reader, conversation, self.step)
        settings = {**settings, "epoch": self.epoch, "step": self.step, "position": self.rows}
        self._prefetcher = Prefetcher(
            maker, settings, self._plan.options.prefetch - self._source.reads_ahead
        )
        self._held.append(self._prefetcher)

    def source_state(self) -> Json:
        return self._reader.state() if self._reader else None

    def take(self, unwanted: threading.Event | None = None) -> list[list[Any]] | None:
        """The next step's slices, or None at the end. After an error, always that error.

        Off the main thread, `unwanted` stands in for Ctrl-C.
        """
        if self.finished:
            return None
        if self._failure:
            raise self._failure
        step, waited = self._peeked.popleft() if self._peeked else self._receive(unwanted)
        if isinstance(step, BaseException):
            raise self._fail(step)
        if not step.rows:
            self._finish(step)
            return None
        if step.chunk and self._reader:
            self._reader.commit(step.chunk)
        self.step += 1
        self.rows += step.rows
        self.stats.count(step.rows, waited)
        return step.slices

    def ends_within(self, steps: int) -> bool:
        """Whether the epoch has fewer steps left than these. It hands out nothing.

        If it has none, it ends, as it does for `take`.
        """
        if not self.readable:
            return self.take() is None
        for index in range(steps):
            if index == len(self._peeked):
                self._peeked.append(self._receive(None))
            step, _ = self._peeked[index]
            if isinstance(step, BaseException):
                raise self._fail(step)
            if not step.rows:
                return index > 0 or self.take() is None
        return False

    def _receive(self, unwanted: threading.Event | None) -> tuple[Step | BaseException, float]:
        prefetcher = self._prefetcher
        assert prefetcher
        # A read that Ctrl-C interrupted has already asked.
        if not self._asked:
            self._asked = True
            prefetcher.ask()
        began = self.stats.begin()
        if prefetcher.ready.empty():
            item = self._wait(prefetcher, began, unwanted)
        else:
            item = prefetcher.ready.get(), 0.0
        self._asked = False
        return item

    def close(self, why: str = "it was closed") -> None:
        """Stops reading ahead. The position can still be saved."""
        self._failure = self._failure or InputError(
            f"This iterator cannot be read because {why}; call iter on the dataset for a new one."
        )
        self._stop(f"{self._who} closed its iterator at step {self.step}. {_ALIKE}")
        if self._prefetcher:
            self._prefetcher.join(_POLL_SECONDS * 2)
            while not self._prefetcher.ready.empty():
                self._prefetcher.ready.get()
            self._prefetcher.ready.put(self._failure)

    def _stop(self, reason: str) -> None:
        self.stats.end()
        if self._prefetcher:
            self._prefetcher.stop(reason)
        if self._reader:
            self._reader.close()

    def _fail(self, error: BaseException) -> BaseException:
        if self._failure is None:
            if isinstance(error, StopIteration):
                # It would pass for the end of the epoch.
                cause, error = error, RuntimeError(f"The source raised {error!r} within a batch.")
                error.__cause__ = cause
            self._failure = error
            self._stop(f"{self._who} failed at step {self.step}: {error}")
        return self._failure

    def _finish(self, step: Step) -> None:
        if self._reader:
            self._reader.finish()
        self.finished = True
        self.stats.end()
        self._release()
        pad = 'Pass last_batch="pad" to get every row.'
        if step.unread:
            warnings.warn(
                f"Epoch {self.epoch} ends after {self.step} steps because a client has run out of "
                f"rows, while client {step.unread[0]} still has a full share. {pad}",
                stacklevel=4,
            )
        elif not self.step and self._source.num_rows < 0:
            warn_too_short(self._plan, "too few", stacklevel=5)

    def _wait(
        self, prefetcher: Prefetcher, began: float, unwanted: threading.Event | None
    ) -> tuple[Step | BaseException, float]:
        """Blocks for the next item, keeping the deadline and noting whom the time went to."""
        maker, timeout = prefetcher.maker, self.timeout
        blocked = logged = time.monotonic()
        log_every = min(STALL_LOG_SECONDS, timeout / 2)
        cause = "source"
        while True:
            if (wait := maker.wait) and wait.kind != "client":
                cause = wait.kind
            try:
                item = prefetcher.ready.get(timeout=_POLL_SECONDS)
                break
            except queue.Empty:
                now, wait = time.monotonic(), maker.wait
            if unwanted and unwanted.is_set():
                raise KeyboardInterrupt
            if wait and now - max(blocked, wait.since) > timeout:
                return self._give_up(maker, wait.what, wait.kind == "client"), 0.0
            if now - logged > log_every:
                logged = now
                logging.warning(
                    "dtensor-input: step %d of epoch %d has been waiting for %.0f s, now for %s.",
                    *(self.step, self.epoch, now - blocked, wait.what if wait else "the source"),
                )
        ended = time.perf_counter()
        if isinstance(item, Step):
            handed_over = ended if item.slowest is None else max(began, item.read_at)
            if handed_over > began:
                self.stats.blame(cause, handed_over - began)
            if handed_over < ended:
                self.stats.blame(f"client {item.slowest}", ended - handed_over)
        return item, ended - began

    def _give_up(self, maker: StepMaker, what: str, on_client: bool) -> InputError:
        detail = maker.conversation.explain() if on_client and maker.conversation else ""
        message = (
            f"Gave up on step {self.step} of epoch {self.epoch} after timeout={self.timeout:g} s "
            f"of waiting for {what}. {detail or 'Raise timeout if it is only slow.'}"
        )
        if on_client:
            devices.free_stuck_collectives(message)
        return InputError(message)


_ALIKE = "All clients must call iter and next alike."


def warn_too_short(plan: Plan, rows: int | str, stacklevel: int) -> None:
    options = plan.options
    way_out = "" if options.pads_last_batch else ' Use a smaller batch, or last_batch="pad".'
    warnings.warn(
        f"The dataset has {rows} rows for one batch of global_batch_size="
        f"{options.global_batch_size}, so an epoch is empty.{way_out}",
        stacklevel=stacklevel,
    )


def _release(prefetchers: list[Prefetcher], reader: Reader | None, reason: str) -> None:
    for prefetcher in prefetchers:
        prefetcher.stop(reason)
    if reader:
        reader.close()
        reader.abandon()
