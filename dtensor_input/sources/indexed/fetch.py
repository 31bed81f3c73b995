"""From a step's indices to a batch, in this process or in a worker."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...batches.collate import Collator, blame, detach, name_rows
from ...batches.leaves import RowNamer, namer
from ...batches.merge import merge
from ...core.types import Array
from ...order.permutation import row_rng
from ...tables.base import Table
from ...tables.joining import join
from .bad_rows import BadRows, find_bad_rows


class Request(NamedTuple):
    indices: Array
    positions: Array
    seeds: tuple[int, ...]  # for each source
    epoch: int
    sources: Array | None = None  # in a mix


@dataclasses.dataclass
class Fetcher:
    """Reads, transforms and collates the rows of a step. Each worker has a copy."""

    rows: Table
    length: int  # of a lap
    transform: Callable[[Any, np.random.Generator], Any] | None
    collator: Collator
    # Rows that fail are reported as `BadRows`.
    lenient: bool = False

    @property
    def direct(self) -> bool:
        return self.transform is None and self.collator.function is None

    @property
    def plain(self) -> bool:
        """No code of the user's touches the rows."""
        return self.direct and self.rows.plain

    def namer(self, request: Request) -> RowNamer:
        return namer(request.indices)

    def __call__(self, request: Request) -> Any:
        if self.direct:
            return self._read(self.rows.batch, request.indices)
        return self.collator(self.examples(request), namer(request.indices))

    def examples(self, request: Request) -> list[Any]:
        examples = self._read(self.rows.examples, request.indices)
        if self.transform is None:
            return examples
        transform, positions = self.transform, request.positions.tolist()

        def apply(place: int) -> None:
            lap, position = divmod(positions[place], self.length)
            rng = row_rng(request.seeds[0], request.epoch + lap, position)
            try:
                result = transform(examples[place], rng)
            except BaseException as error:
                raise blame(error, f"transform, on row {request.indices[place]}")  # noqa: B904
            examples[place] = detach(result)

        if self.lenient:
            find_bad_rows(len(examples), apply)
        else:
            for place in range(len(examples)):
                apply(place)
        return examples

    def _read(self, read: Callable[[Array], Any], indices: Array) -> Any:
        try:
            return read(indices)
        except Exception as error:
            if self.lenient:
                find_bad_rows(len(indices), lambda place: read(indices[place : place + 1]), error)
            raise


class Part(NamedTuple):
    """One source's rows of a mix's request."""

    source: int
    places: Array
    request: Request


@dataclasses.dataclass
class MixFetcher:
    """The same for a mix."""

    names: Sequence[str]
    fetchers: Sequence[Fetcher]
    collator: Collator
    source_key: str | None
    # False where TensorFlow code has yet to run on some parts: the result is the list of them.
    joins: bool

    @property
    def plain(self) -> bool:
        return self.collator.function is None and all(one.plain for one in self.fetchers)

    def namer(self, request: Request) -> RowNamer:
        sources: Any = request.sources
        return lambda place: f"row {request.indices[place]} of {self.names[sources[place]]!r}"

    def __post_init__(self) -> None:
        tables = [one.rows for one in self.fetchers]
        self._whole = join(tables) if self.joins and self.plain else None
        self._firsts = np.cumsum([0, *(table.size for table in tables)])

    def __call__(self, request: Request) -> Any:
        if self._whole:
            # Bad rows are read again below, source by source, which names and forgives them.
            with contextlib.suppress(ValueError):
                rows = self._firsts[request.sources] + request.indices
                return self._keyed(self._whole.batch(rows), request)
        parts = split(request)
        if self.collator.function is None:
            batches = self.for_each(parts, lambda part: self.fetchers[part.source](part.request))
            return self.join(request, parts, batches) if self.joins else batches
        examples: list[Any] = [None] * len(request.indices)
        found = self.for_each(parts, lambda p: self.fetchers[p.source].examples(p.request))
        for part, rows in zip(parts, found, strict=True):
            for place, row in zip(part.places.tolist(), rows, strict=True):
                examples[place] = row
        return self._keyed(self.collator(examples, self.namer(request)), request)

    def for_each(self, parts: list[Part], work: Callable[[Part], Any]) -> list[Any]:
        """The results of `work`, whose errors are told in terms of the mix."""
        results = []
        for part in parts:
            try:
                results.append(work(part))
            except BadRows as bad:
                raise bad.moved(part.places) from bad.__cause__
            except Exception as error:
                error.add_note(f"That is in the source {self.names[part.source]!r}.")
                raise
        return results

    def join(self, request: Request, parts: list[Part], batches: list[Any]) -> Any:
        places = [part.places for part in parts]
        return self._keyed(merge(batches, places, "element", self.namer(request)), request)

    def _keyed(self, batch: Any, request: Request) -> Any:
        key = self.source_key
        if key is None:
            return batch
        if not isinstance(batch, dict):
            raise TypeError(
                f"source_key={key!r} needs batches that are dicts. Give each source a dict of "
                "columns, or a transform that returns a dict."
            )
        if key in batch:
            raise ValueError(f"source_key={key!r} is a leaf of the rows already. Choose another.")
        return {**batch, key: np.asarray(request.sources, np.int32)}


def split(request: Request) -> list[Part]:
    indices, positions, seeds, epoch, sources = request
    assert sources is not None
    order = np.argsort(sources, kind="stable")
    indices, positions, sources = indices[order], positions[order], sources[order]
    starts = [0, *(np.flatnonzero(sources[1:] != sources[:-1]) + 1).tolist()]
    parts = []
    for run in map(slice, starts, [*starts[1:], None]):
        source = int(sources[run.start])
        own = Request(indices[run], positions[run], (seeds[source],), epoch)
        parts.append(Part(source, order[run], own))
    return parts


class Naming:
    """What a worker is loading, put into words only when a message needs it."""

    def __init__(self, count: int, name_row: RowNamer) -> None:
        self._count, self._name_row = count, name_row

    def __str__(self) -> str:
        return name_rows(self._count, self._name_row)
