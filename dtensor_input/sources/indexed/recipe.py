"""A mix's checked arguments, and the sample that shows its sources to fit together."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...batches.collate import Collator
from ...batches.leaves import Untyped, dtype_name, holds, values_of
from ...batches.signature import first_row_spec
from ...core import tree
from ...core.errors import InputError
from ...order.mixing import Mix
from ...tables.base import sample_indices
from ...workers.inline import run_here
from .bad_rows import BadRows
from .fetch import Fetcher, MixFetcher, Request

if TYPE_CHECKING:
    from .tf_transform import TfTransform

# Rows of a source that are tried before it is given up, so that one damaged row stops no run.
_TRIES = 8


class Member(NamedTuple):
    """What an IndexedDataset brings to a mix."""

    fetcher: Fetcher
    size: int
    shuffle: bool
    seed: int | None
    tf_transform: Callable[[Any, Any], Any] | None

    def make_tf_transform(self, lenient: bool) -> "TfTransform | None":
        if self.tf_transform is None:
            return None
        # Only now: without one, indexed data does not need TensorFlow.
        from .tf_transform import TfTransform

        return TfTransform(self.tf_transform, self.fetcher.length, lenient)


@dataclasses.dataclass
class Recipe:
    members: dict[str, Member]
    mix: Mix
    seed: int | None
    length: int | None
    source_key: str | None
    collator: Collator
    declared: Any
    num_workers: int
    max_bad_rows: int
    # A row of each source and its batch, where they were read at construction.
    samples: list[tuple[Request, Any]] | None = None

    def fetcher(self) -> MixFetcher:
        members, lenient = self.members.values(), self.max_bad_rows > 0
        return MixFetcher(
            list(self.members),
            [dataclasses.replace(member.fetcher, lenient=lenient) for member in members],
            self.collator,
            self.source_key,
            joins=not any(member.tf_transform for member in members),
        )

    def check_early(self) -> None:
        """Takes the sample now, unless that must wait for the DTensorDataset.

        TensorFlow code may not run before `initialize`, and data that has opened its files may no
        longer pickle for workers.
        """
        fetcher = self.fetcher()
        if fetcher.joins and (fetcher.plain or not self.num_workers):
            self.samples = self.sample(fetcher)

    def sample(self, load: Callable[[Request], Any]) -> list[tuple[Request, Any]]:
        samples = [self._one_row(source, load) for source in range(len(self.members))]
        if self.declared is None:
            _check_alike(dict(zip(self.members, (batch for _, batch in samples), strict=True)))
        return samples

    def _one_row(self, source: int, load: Callable[[Request], Any]) -> tuple[Request, Any]:
        size = list(self.members.values())[source].size
        seeds, errors = (0,) * len(self.members), []
        for index in sample_indices(size, _TRIES)[:, None]:
            request = Request(index, index, seeds, 0, np.array([source]))
            try:
                return request, run_here(load, request, "a row of each source")
            except BadRows as bad:
                errors.append(bad.__cause__ or bad)
            except Exception as error:
                if type(error) is InputError:
                    raise
                errors.append(error)
        errors[0].add_note(f"No row of the source {list(self.members)[source]!r} could be read.")
        raise errors[0]


def _check_alike(batches: dict[str, Any]) -> None:
    (first, model), *others = batches.items()
    names = tree.names(model)
    for source, batch in others:
        if tree.names(batch) != names:
            raise ValueError(
                f"Rows of the source {source!r} have the leaves {tree.names(batch)}, but those of "
                f"{first!r} have {names}. Give them one structure, with columns or a transform."
            )
    for name, *leaves in zip(names, *map(tree.flatten, batches.values()), strict=True):
        # An empty list tells neither its dtype nor its rank, and Python numbers give way.
        told = [pair for pair in zip(batches, leaves, strict=True) if _values(pair[1]).size]
        told.sort(key=lambda pair: isinstance(pair[1], Untyped))
        for source, leaf in told[1:]:
            spec, wanted = first_row_spec(leaf), first_row_spec(told[0][1])
            gives_way = isinstance(leaf, Untyped) and not isinstance(told[0][1], Untyped)
            fits = holds(wanted.dtype, _values(leaf)) if gives_way else spec.dtype == wanted.dtype
            if not fits or len(spec.shape) != len(wanted.shape):
                raise ValueError(
                    f"{name} is {dtype_name(spec.dtype)}{list(spec.shape)} in the source "
                    f"{source!r} but {dtype_name(wanted.dtype)}{list(wanted.shape)} in "
                    f"{told[0][0]!r}. Give them one dtype and rank, with pack's dtype or a "
                    "transform."
                )


def _values(leaf: Any) -> Any:
    return values_of(leaf.leaf if isinstance(leaf, Untyped) else leaf)
