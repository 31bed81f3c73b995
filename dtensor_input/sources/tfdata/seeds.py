"""Makes a pipeline's shuffle order a function of the epoch.

Each reshuffling stage owns a seed generator that moves on with every pass over it, wherever that
pass is made. To rewind or skip to an epoch, the generator is set to the number of passes that
tf.data would have made by then. The only way in is to restore an iterator over that stage.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from ... import _tf
from . import traits

_DRAWS_PER_PASS = 2


def _first_state(dataset: tf.data.Dataset) -> bytes:
    return _tf.iterator_state.serialize_iterator(
        iter(dataset.with_options(_tf.data.plain_options()))
    )


@functools.lru_cache(maxsize=64)
def _shuffle_state(draws: int) -> bytes:
    first = _first_state(tf.data.Dataset.range(1).shuffle(1, seed=1))
    return _tf.iterator_state.with_seed_draws(first, draws)


@dataclasses.dataclass
class _Generator:
    stage: _tf.stages.Stage
    passes: int = 0  # in one epoch, if no repeat is cut short
    repeated: bool = False  # so that only looking tells how many passes were made
    _window: Any = None
    _template: bytes = b""

    def set(self, passes: int) -> None:
        draws = passes * _DRAWS_PER_PASS
        # A shuffle's own state would be as long as its buffer.
        if self.stage.kind == "Shuffle":
            state = _shuffle_state(draws)
        else:
            self._template = self._template or _first_state(self.stage.dataset)
            state = _tf.iterator_state.with_seed_draws(self._template, draws)
        # Making an iterator counts as a pass, so this one is kept for `get`.
        self._window = self._window or iter(
            self.stage.dataset.with_options(_tf.data.plain_options())
        )
        _tf.iterator_state.deserialize_iterator(self._window, state)

    def get(self) -> int:
        return (
            _tf.iterator_state.seed_draws(_tf.iterator_state.serialize_iterator(self._window))
            // _DRAWS_PER_PASS
        )


class _PythonGenerator(_Generator):
    """A `to_tf_dataset` counts its passes itself."""

    def set(self, passes: int) -> None:
        traits.python_passes(self.stage).next_epoch = passes

    def get(self) -> int:
        return traits.python_passes(self.stage).next_epoch


@dataclasses.dataclass
class _Use:
    """Of one pipeline's generators, by however many datasets."""

    # Held from setting the counts until the first read, by when most stages have drawn.
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    readers: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)


_uses: "weakref.WeakKeyDictionary[tf.data.Dataset, _Use]" = weakref.WeakKeyDictionary()


class Seeds:
    """The generators of one pipeline. Counts are lists with one number of passes for each."""

    def __init__(self, root: _tf.stages.Stage, stand_ins: Mapping[int, _tf.stages.Stage]) -> None:
        generators: dict[int, _Generator] = {}
        for stage, passes, repeated in _reseeding(root):
            key = id(stage.dataset)
            kind = _PythonGenerator if traits.python_passes(stage) else _Generator
            generator = generators.setdefault(key, kind(stand_ins.get(key, stage)))
            generator.passes += passes
            generator.repeated |= repeated
        self._generators = list(generators.values())
        self.passes = [generator.passes for generator in self._generators]
        # Whether they go on drawing after the first read, so that readers cannot share them.
        self.draw_late = any(generator.repeated for generator in self._generators) or (
            bool(generators) and any(stage.kind == "Concatenate" for stage in root.walk())
        )
        use = _uses.setdefault(self._generators[0].stage.dataset, _Use()) if generators else _Use()
        self.lock, self.readers = use.lock, use.readers

    def current(self, otherwise: list[int]) -> list[int]:
        return [
            generator.get() if generator.repeated else count
            for count, generator in zip(otherwise, self._generators, strict=True)
        ]

    def set(self, counts: list[int], only_repeated: bool = False) -> None:
        for count, generator in zip(counts, self._generators, strict=True):
            if generator.repeated or not only_repeated:
                generator.set(count)


class Starts:
    """The counts with which each epoch begins: as noted, or else counted on from the last noted."""

    def __init__(self) -> None:
        self._noted: dict[int, list[int]] = {}

    def of(self, epoch: int, passes: list[int]) -> list[int]:
        known = max((other for other in self._noted if other <= epoch), default=0)
        pairs = zip(self._noted.get(known, [0] * len(passes)), passes, strict=True)
        return [count + (epoch - known) * each for count, each in pairs]

    def note(self, epoch: int, passes: list[int], counts: list[int]) -> None:
        if counts != self.of(epoch, passes):
            self._noted[epoch] = counts


def _reseeding(root: _tf.stages.Stage) -> Iterator[tuple[_tf.stages.Stage, int, bool]]:
    """The reseeding stages, how often an epoch opens each, and whether that may vary."""
    stack = [(root, 1, 0, False)]
    while stack:
        # `stage` is read through `passes` times, and opened `unread` more times without a read.
        stage, passes, unread, repeated = stack.pop()
        if stage.reseeds:
            yield stage, passes + unread, repeated
        elif traits.python_passes(stage):
            yield stage, passes, repeated
        for hidden in stage.hidden_shuffles:
            yield hidden, passes, bool(passes)
        if stage.kind in ("Cache", "Snapshot"):
            # What lies before a cache is read once, so its first order stays.
            passes, unread, repeated = 0, 0, False
        elif stage.kind == "Shuffle":
            unread = 0
        elif stage.kind == "Repeat" and passes:
            # A repeat opens its input once more at the end, unless it is fused with a shuffle.
            if stage.count > 1 and stage.inputs[0].kind != "Shuffle":
                unread += passes
            passes, repeated = passes * max(stage.count, 1), True
        stack += [(earlier, passes, unread, repeated) for earlier in reversed(stage.inputs)]
