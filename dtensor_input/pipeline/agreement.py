"""What the clients decide together: that they fit, and each step's rows, shapes or end.

All talk between clients during a pass goes through `Agreement`. One client decides alone.
"""

import dataclasses
import warnings
from typing import Any, NamedTuple, TypedDict

import numpy as np

from ..batches import padding
from ..batches.checksums import leaf_fingerprint
from ..cluster.conversation import Conversation, PeerError
from ..core.errors import InputError, ShapeError
from ..core.types import Json, Leaf, RaggedRows, Wait
from ..mesh.plan import Plan, unequal_rows
from ..sources.base import Chunk, Reader, Source

# The order of a reader that has ended, which differs from that of any reader that gives one.
NO_MORE_ROWS = "no more rows"


class Vote(TypedDict, total=False):
    """What one client has for one step."""

    count: int  # real rows of its group; absent on a client that does not read
    shapes: list[tuple[int, ...] | None]  # its longest row, for each leaf of unknown size
    order: str
    checksums: dict[str, tuple[int, bool]]  # under DATA: leaf -> checksum, and whether it varies
    exact: list[str]  # the leaves of those that must agree


@dataclasses.dataclass(slots=True)
class Verdict:
    rows: int = 0  # real rows in the global batch; 0 ends the epoch
    count: int = 0  # those of the addressed client's group
    shapes: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    checksums: list[str] | None = None  # the leaves that have agreed in every step so far
    unread: list[int] | None = None  # at a "drop" end, the clients that still had a full share
    error: str | None = None
    bad_shape: bool = False


class Agreed(NamedTuple):
    """One step, as every client has it."""

    rows: int  # real rows in the global batch; 0 ends the epoch
    count: int  # those of this client's row group
    shapes: list[Any]  # of a row, for each of the plan's outputs
    slowest: int | None  # the other client that was waited for the longest
    unread: list[int] | None


class Agreement:
    """One pass's exchanges with the other clients. One thread talks; any may `interrupt`."""

    def __init__(self, plan: Plan, source: Source, reader: Reader | None, step: int) -> None:
        self._plan, self._source, self._reader = plan, source, reader
        self._judge = Judge(plan, step)
        self._compared = [leaf.name for leaf in plan.leaves]
        self._varying = [i for i, leaf in enumerate(plan.leaves) if None in leaf.row_shape]
        self._shapes: list[Any] = [leaf.row_shape for leaf in plan.outputs]
        self._client, clients = plan.placement.client, plan.placement.grid.clients
        self._talk = Conversation("iterator", self._client, clients) if len(clients) > 1 else None

    @property
    def wait(self) -> Wait | None:
        return self._talk.wait if self._talk else None

    def start(self, settings: dict[str, Json], hints: dict[str, Json]) -> None:
        """Raises on every client unless all have these settings. Other `hints` are a warning."""
        if not self._talk:
            return

        def compare(told: dict[int, Json]) -> dict[int, Json]:
            found = [compare_settings({c: both[i] for c, both in told.items()}) for i in (0, 1)]
            return dict.fromkeys(told, found)

        (difference, doubt), _ = self._talk.consult([settings, hints], compare)
        if difference:
            raise InputError(difference)
        if doubt:
            warnings.warn(doubt, stacklevel=1)

    def step(self, chunk: Chunk | None) -> Agreed:
        verdict, slowest = self._decide(self._vote(chunk))
        if verdict.error:
            raise (ShapeError if verdict.bad_shape else InputError)(verdict.error)
        if verdict.rows:
            self._compared = verdict.checksums or self._compared
            for index, shape in zip(self._varying, verdict.shapes, strict=True):
                self._shapes[index] = tuple(shape)
        else:
            self._audit()
        return Agreed(verdict.rows, verdict.count, self._shapes, slowest, verdict.unread)

    def alike(self, value: Json) -> bool:
        """Whether all clients give the same value."""
        assert self._talk
        answer, _ = self._talk.consult(
            value, lambda told: dict.fromkeys(told, all(v == value for v in told.values()))
        )
        return bool(answer)

    def send(self, peer: int, message: bytes) -> None:
        assert self._talk
        self._talk.send(peer, message)

    def receive(self, peer: int) -> bytes:
        assert self._talk
        return self._talk.receive(peer)

    def explain(self) -> str:
        """What the awaited client is doing."""
        return self._talk.explain() if self._talk else ""

    def interrupt(self) -> None:
        if self._talk:
            self._talk.interrupt()

    def leave(self, reason: str | BaseException | None) -> None:
        """With a `reason`, clients that still wait on this one raise it."""
        if isinstance(reason, BaseException) and not isinstance(reason, PeerError):
            kind = type(reason).__name__
            reason = f"The input of client {self._client} failed with {kind}: {reason}"
        if self._talk:
            self._talk.leave(None if reason is None else str(reason))

    def _vote(self, chunk: Chunk | None) -> Vote:
        if chunk is None:
            return {"count": 0, "order": NO_MORE_ROWS} if self._reader else {}
        vote: Vote = {"count": chunk.count}
        if self._varying and chunk.leaves and chunk.count:
            vote["shapes"] = [self._longest(index, chunk.leaves[index]) for index in self._varying]
        if chunk.order is not None:
            vote["order"] = chunk.order
        if chunk.whole is not None:
            vote["checksums"] = {
                plan.name: (leaf_fingerprint(leaf), _varies(leaf))
                for plan, leaf in zip(self._plan.leaves, chunk.whole, strict=True)
                if plan.name in self._compared
            }
            vote["exact"] = [
                plan.name
                for plan in self._plan.leaves
                if chunk.exact and plan.dtype.kind in "biuO"
                if vote["checksums"].get(plan.name, (0, False))[1]
            ]
            chunk.whole = None
        return vote

    def _longest(self, index: int, leaf: Leaf | None) -> tuple[int, ...] | None:
        plan = self._plan.leaves[index]
        if isinstance(leaf, RaggedRows) and not plan.padded and np.ptp(leaf.shapes, axis=0).any():
            raise unequal_rows(plan.name, leaf.shapes.tolist())
        return None if leaf is None else padding.longest(leaf)

    def _decide(self, vote: Vote) -> tuple[Verdict, int | None]:
        if self._talk is None:
            verdict, counts = self._judge.decide({0: vote})
            verdict.count = counts[0]
            return verdict, None
        answer, slowest = self._talk.consult(vote, self._answers)
        return Verdict(**answer), slowest

    def _answers(self, votes: dict[int, Vote]) -> dict[int, Json]:
        verdict, counts = self._judge.decide(votes)
        common = {field: getattr(verdict, field) for field in Verdict.__slots__}
        group_of = self._plan.placement.group_of
        return {client: {**common, "count": counts[group_of[client]]} for client in votes}

    def _audit(self) -> None:
        """Where rows could be lost unseen, the clients add up what they got before any ends."""
        audit = self._source.audit
        if audit is None:
            return
        tally = self._reader.tally() if self._reader else None
        if self._talk:
            loss, _ = self._talk.consult(
                tally, lambda told: dict.fromkeys(told, audit([t for t in told.values() if t]))
            )
        else:
            loss = audit([tally])
        if loss:
            raise InputError(loss)


def _varies(leaf: Leaf) -> bool:
    if isinstance(leaf, RaggedRows):
        return bool(np.ptp(leaf.shapes, axis=0).any()) or _varies(
            leaf.values.reshape(len(leaf.shapes), -1)
        )
    first = leaf_fingerprint(leaf[:1])
    return any(leaf_fingerprint(leaf[row : row + 1]) != first for row in range(1, len(leaf)))


def compare_settings(settings: dict[int, dict[str, Json]]) -> str | None:
    """The first difference between the clients' descriptions of an epoch, as a message."""
    (root, expected), *others = settings.items()
    for client, found in others:
        for key in {**expected, **found}:
            if found.get(key) != expected.get(key):
                return (
                    f"The clients disagree on {key}: client {root} has {expected.get(key)}, "
                    f"client {client} has {found.get(key)}. {_ADVICE.get(key, _ALIKE)}"
                )
    return None


_OFF = (
    "If each client's dataset is already its own part, set "
    "options.experimental_distribute.auto_shard_policy to OFF."
)
_ALIKE = "Every client must make the dataset with the same arguments, and in the same order."
_ADVICE = {
    **dict.fromkeys(("epoch", "step", "position"), "All must call iter, set_epoch and load alike."),
    **dict.fromkeys(("files", "pipeline", "length", "policy"), f"{_ALIKE} {_OFF}"),
    "the order of the rows": f"{_ALIKE} {_OFF}",
    "the data's fingerprint": "Every client must have the same data, whole and in one order.",
    "the devices' owners": "List the mesh's global_devices, so that each client knows them.",
}


class Judge:
    """Decides the steps of one pass."""

    def __init__(self, plan: Plan, step: int) -> None:
        self._plan = plan
        self._step = step
        self._varying = [leaf for leaf in plan.leaves if None in leaf.row_shape]
        self._proven: set[str] = set()

    def decide(self, votes: dict[int, Vote]) -> tuple[Verdict, list[int]]:
        """The verdict, less its `count`, and each row group's count."""
        groups = self._plan.placement.groups
        counts = [votes[group.clients[0]].get("count", 0) for group in groups]
        try:
            return self._decide(votes, counts), counts
        except InputError as error:
            return Verdict(error=str(error), bad_shape=isinstance(error, ShapeError)), counts
        finally:
            self._step += 1

    def _decide(self, votes: dict[int, Vote], counts: list[int]) -> Verdict:
        plan, rows, checksums = self._plan, sum(counts), None
        if len(votes) > 1:
            self._check_order(votes)
        if not rows:
            return Verdict()
        if rows < plan.options.global_batch_size and not plan.options.pads_last_batch:
            groups = zip(plan.placement.groups, counts, strict=True)
            return Verdict(unread=[g.clients[0] for g, count in groups if count == len(g.rows)])
        if len(votes) > 1:
            checksums = self._check_checksums(votes, rows)
        told = [vote["shapes"] for vote in votes.values() if "shapes" in vote]
        shapes = [
            plan.step_shape(leaf, [shapes[index] for shapes in told if shapes[index] is not None])
            for index, leaf in enumerate(self._varying)
        ]
        return Verdict(rows, shapes=shapes, checksums=checksums)

    def _check_order(self, votes: dict[int, Vote]) -> None:
        orders = {client: vote["order"] for client, vote in votes.items() if "order" in vote}
        root = min(orders, default=0)
        for client, order in orders.items():
            if order != orders[root]:
                raise InputError(
                    f"The clients disagree on the order at step {self._step}: client {root} has "
                    f"{orders[root]}, client {client} has {order}. Every client must give the same "
                    "sampler or dataset, for the whole mesh, and the library divides it: a "
                    f"sampler per rank is wrong. {_OFF}"
                )

    def _check_checksums(self, votes: dict[int, Vote], rows: int) -> list[str] | None:
        """Under DATA, some leaf that has varied from row to row must have agreed in every step."""
        told = {client: vote["checksums"] for client, vote in votes.items() if "checksums" in vote}
        if not told:
            return None
        (root, expected), *others = told.items()
        differing = {
            name: client
            for client, found in others
            for name in expected
            if found[name][0] != expected[name][0]
        }
        agreeing = [name for name in expected if name not in differing]
        self._proven.update(name for name in agreeing if expected[name][1] or rows == 1)
        broken = any(name in differing for vote in votes.values() for name in vote.get("exact", ()))
        if not differing or (self._proven.intersection(agreeing) and not broken):
            return agreeing
        why = (
            "nothing random explains it" if broken else "no leaf that varies from row to row agrees"
        )
        raise InputError(
            f"The clients disagree on the order of the rows at step {self._step}: "
            f"{', '.join(differing)} differs between client {root} and client "
            f"{min(differing.values())}, and {why}. The DATA "
            "policy needs the same order everywhere: seed every shuffle and keep the pipeline "
            f"deterministic, or add an id leaf if all the others are randomly augmented. {_OFF}"
        )
