"""The source of a MixedDataset, and its state: a position for each of the mix's sources."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
from absl import logging

from ...batches.merge import merge
from ...batches.signature import Signature
from ...core.types import INFINITE, Json, LeafSpec
from ...order.computed import ANY_COUNT, check_state
from ...order.mixing import Mix, MixSchedule
from ...order.permutation import MAX_LENGTH
from ...sharding.assignment import Assignment
from ...state.format import Saved
from ...tables.base import digest
from .contents import Contents, warn_of_seed
from .fetch import Request, split
from .recipe import Recipe
from .source import TableReader, TableSource


@dataclasses.dataclass(frozen=True)
class _Run:
    """What a loaded state adds to the mix's arguments."""

    seed: int
    seeds: tuple[int, ...]
    mix: Mix
    # From this epoch on, epoch `e` starts at the mix's row `e * length + shift`.
    epoch: int = 0
    shift: int = 0
    # The saved entries of sources that are no longer in the mix, for their return.
    removed: dict[str, Json] = dataclasses.field(default_factory=dict)


class _Pass(MixSchedule):
    run: _Run


class MixedSource(TableSource):
    reorders = True

    def __init__(self, recipe: Recipe, assignment: Assignment) -> None:
        length, size = recipe.length, assignment.global_batch_size
        if length and length % size and not assignment.keeps_partial:
            raise ValueError(
                f"global_batch_size={size} does not divide the mix's length={length}, so epochs "
                f'would lose rows. Use length={length + -length % size}, or last_batch="pad".'
            )
        self._recipe, members = recipe, recipe.members.values()
        self.num_rows = length or INFINITE
        self._sizes = np.array([member.size for member in members])
        self._shuffles = np.array([member.shuffle for member in members])
        self._run = self._fresh(assignment.shared_seed if recipe.seed is None else recipe.seed)
        self._fetcher = fetcher = recipe.fetcher()
        self._tf_transforms = [
            member.make_tf_transform(recipe.max_bad_rows > 0) for member in members
        ]
        tables: dict[Any, Any] = {name: one.fetcher.rows for name, one in recipe.members.items()}
        alone = fetcher.plain and fetcher.joins and not recipe.max_bad_rows
        super().__init__(
            tables, fetcher, assignment, recipe.num_workers, recipe.max_bad_rows, alone
        )
        self.reads_in_bulk &= fetcher.joins
        try:
            self._contents = Contents(tables, assignment.check_data)
            self.signature = self._find_signature()
        except BaseException:
            self.close()
            raise
        self.element = self.signature.element

    @property
    def seeds(self) -> tuple[int, int]:  # type: ignore[override]
        return self._run.seed, self._run.seed

    def _find_signature(self) -> Signature:
        recipe, fetcher = self._recipe, self._fetcher
        samples = recipe.samples or recipe.sample(lambda rows: self.finish(rows, fetcher(rows)))
        indices = np.concatenate([request.indices for request, _ in samples])
        name_row = fetcher.namer(Request(indices, indices, (), 0, np.arange(len(samples))))
        places = list(np.arange(len(samples))[:, None])
        batch = merge([batch for _, batch in samples], places, "element", name_row)
        declared, key = recipe.declared, recipe.source_key
        if declared is None:
            free: dict[str, set[int]] = {}
            for transform in filter(None, self._tf_transforms):
                for name, axes in transform.varying.items():
                    free.setdefault(name, set()).update(axes)
            signature = Signature.inferred(batch, self.assignment.padded, free)
        else:
            if key and isinstance(declared, dict):
                declared = {key: LeafSpec(np.dtype(np.int32), (None,)), **declared}
            signature = Signature.declared(declared, self.assignment)
        signature.check(batch, len(samples), name_row)
        return signature

    def finish(self, request: Request, fetched: Any) -> Any:
        if self._fetcher.joins:
            return fetched
        parts = split(request)
        batches = dict(zip((part.source for part in parts), fetched, strict=True))

        def transformed(part: Any) -> Any:
            transform = self._tf_transforms[part.source]
            batch = batches[part.source]
            return transform(batch, part.request) if transform else batch

        return self._fetcher.join(request, parts, self._fetcher.for_each(parts, transformed))

    def identity(self) -> dict[str, Json]:
        return {"kind": "mixed", "length": self._recipe.length}

    def settings(self) -> dict[str, Json]:
        assert isinstance(self.latest, _Pass)
        names, run, latest = list(self.tables), self._run, self.latest
        described = {
            "the mix's sources": list(zip(names, self._sizes.tolist(), strict=True)),
            "the sources' shuffle": self._shuffles.tolist(),
            "the mix's weights": self._recipe.mix.describe(),
            "seed": run.seed,
            "the sources' seeds": run.seeds,
            "the sources' positions": latest.mix.positions(
                latest.offset + latest.position
            ).tolist(),
        }
        brief = {k: text if len(text := str(v)) < 400 else digest(v) for k, v in described.items()}
        return {**brief, **self._contents.to_compare(strictly=True)}

    def hints(self) -> dict[str, Json]:
        return self._contents.to_compare(strictly=False)

    def summary(self) -> str:
        schedule = self.latest if isinstance(self.latest, _Pass) else self._pass(self._run, 0)
        row, length = schedule.offset + schedule.position, self._recipe.length
        extent = f"epochs of {length} rows" if length else "endless"
        lines = [
            f"MixedDataset of {len(self.tables)} sources ({extent}; seed {self._run.seed}), at row "
            f"{row}; {self.who_reads()}"
        ]
        width = max(map(len, self.tables))
        shares, positions = schedule.mix.stage(row).shares.fractions, schedule.mix.positions(row)
        for name, size, share, at in zip(self.tables, self._sizes, shares, positions, strict=True):
            pace = f", one in {size / share:,.0f} rows" if share else ""
            lines.append(
                f"{name:{width}} {size:>11,} rows, share {100 * share:.4g}%, "
                f"{at / size:.2f} laps{pace}"
            )
        return "\n".join(lines)

    def schedule(self, epoch: int, saved: Saved | None) -> MixSchedule:
        if saved is None:
            return self._pass(self._run, epoch)
        run = self._load(saved.state)
        schedule = self._make(run, run.mix, saved.state["row"] - saved.rows, epoch, saved.rows)
        if length := self._recipe.length:
            # Another batch size may leave a remainder, with which the next epoch then begins.
            end = saved.state["row"] + schedule.rows_in(length)
            run = dataclasses.replace(run, epoch=epoch + 1, shift=end - (epoch + 1) * length)
        self._run = run
        return schedule

    def open_at(self, seeds: tuple[int, int], epoch: int, rows: int, mark: Json) -> TableReader:
        self._run = self._fresh(seeds[0])
        return TableReader(self, self._pass(self._run, epoch, rows))

    def state_at_start(self, epoch: int) -> Json:
        return self.state(self._pass(self._run, epoch))

    def state(self, schedule: _Pass) -> Json:
        run, row = schedule.run, schedule.offset + schedule.position
        stage = schedule.mix.stage(row)
        columns = {
            "position": schedule.mix.positions(row).tolist(),
            "share": stage.shares.fractions,
            "rows": self._sizes.tolist(),
            "shuffle": self._shuffles.tolist(),
            "seed": run.seeds,
            "fingerprint": self._contents.fingerprints.values(),
        }
        entries = (
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        )
        sources = {name: {**entry, "share": 0.0} for name, entry in run.removed.items()}
        sources.update(zip(self.tables, entries, strict=True))
        return {"seed": run.seed, "row": row, "since": stage.first_row, "sources": sources}

    def _fresh(self, seed: int) -> _Run:
        seeds = [
            _seed_of(name, seed) if member.seed is None else member.seed
            for name, member in self._recipe.members.items()
        ]
        return _Run(seed, tuple(seeds), self._recipe.mix)

    def _pass(self, run: _Run, epoch: int, position: int = 0) -> _Pass:
        """A pass from the start of an epoch. One before a loaded state follows the arguments."""
        length = self._recipe.length
        if length and epoch >= run.epoch:
            return self._make(run, run.mix, epoch * length + run.shift, epoch, position)
        return self._make(run, self._recipe.mix, epoch * (length or 0), epoch, position)

    def _make(self, run: _Run, mix: Mix, offset: int, epoch: int, position: int) -> _Pass:
        length = self._recipe.length
        if offset > MAX_LENGTH:
            raise ValueError(f"Epoch {epoch} would start past row 2**62 of the mix.")
        # Epochs of a length carry on. An endless one starts each source at the lap of its number.
        lap = 0 if length else epoch
        facts = self._sizes, self._shuffles, run.seeds, lap
        schedule = _Pass(mix, offset, *facts, self.assignment, length, position)
        schedule.run = run
        return schedule

    def _load(self, state: Any) -> _Run:
        check_state(state, {}, {"seed": ANY_COUNT, "row": MAX_LENGTH, "since": MAX_LENGTH})
        row, saved, recipe = state["row"], state["sources"], self._recipe
        seeds, positions = list(self._fresh(state["seed"]).seeds), np.zeros_like(self._sizes)
        for number, (name, member) in enumerate(recipe.members.items()):
            if entry := saved.get(name):
                _check_same(name, entry, member.size, member.shuffle)
                seeds[number], positions[number] = entry["seed"], entry["position"]
        self._contents.check({name: entry["fingerprint"] for name, entry in saved.items()})
        warn_of_seed("The mix's seed", recipe.seed, state["seed"])
        for (name, member), seed in zip(recipe.members.items(), seeds, strict=True):
            warn_of_seed(f"The seed of the source {name!r}", member.seed, seed)

        shares = dict(zip(recipe.members, recipe.mix.stage(row).shares.fractions, strict=True))
        before = {name: entry["share"] for name, entry in saved.items()}
        changes = [
            f"{name!r} {_change(before.get(name), shares.get(name))}"
            for name in {**shares, **before}
            if (before.get(name) or 0) != (shares.get(name) or 0) or name not in before
        ]
        if changes:
            logging.warning(
                "dtensor-input: the mix has changed at row %d, and each source carries on from its "
                "own position: %s.",
                *(row, "; ".join(changes)),
            )
        # New shares begin a stage here, as they would have in a schedule.
        same = all((before.get(name) or 0) == share for name, share in shares.items())
        mix = recipe.mix.resumed(row, state["since"] if same else row, positions)
        removed = {name: entry for name, entry in saved.items() if name not in shares}
        return _Run(state["seed"], tuple(seeds), mix, removed=removed)


def _seed_of(name: str, seed: int) -> int:
    """Released: a mix without a state must give the same rows in every version."""
    text = f"source {seed} {name}".encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def _check_same(name: str, entry: Json, size: int, shuffle: bool) -> None:
    check_state(entry, {}, {"seed": ANY_COUNT, "position": MAX_LENGTH})
    if (entry["rows"], entry["shuffle"]) != (size, shuffle):
        raise ValueError(
            f"The source {name!r} was saved with {entry['rows']} rows and shuffle="
            f"{entry['shuffle']}, but has {size} rows and shuffle={shuffle}, so its position means "
            "other rows. Add new data as a source of its own, or rename this one to start it anew."
        )


def _change(before: float | None, now: float | None) -> str:
    if now is None:
        return "was removed"
    return f"was added at {now:.4g}" if before is None else f"went from {before:.4g} to {now:.4g}"
