"""Makes a pass's steps: read, agree with the other clients, pad, slice. Runs ahead of training."""

import dataclasses
import time
from typing import Any

import numpy as np

from .. import _tf
from ..batches import padding
from ..batches.checksums import leaf_fingerprint
from ..cluster import wire
from ..cluster.conversation import Conversation
from ..core.errors import InputError, ShapeError
from ..core.types import Array, Json, Leaf, RaggedRows, Wait
from ..mesh.plan import Plan, unequal_rows
from ..mesh.slicer import Slicer
from ..sources.base import Chunk, Reader, Source
from .agreement import NO_MORE_ROWS, Judge, Verdict, Vote, compare_settings


@dataclasses.dataclass(slots=True)
class Step:
    """One batch, or with no rows the end of the epoch."""

    rows: int
    chunk: Chunk | None
    slices: list[list[Any]]  # a tensor for each output and local device
    read_at: float  # from here on the step was with the other clients, if there are any
    slowest: int | None
    unread: list[int] | None = None


class StepMaker:
    def __init__(
        self,
        plan: Plan,
        slicer: Slicer,
        source: Source,
        reader: Reader | None,
        conversation: Conversation | None,
        step: int,
    ) -> None:
        self._plan = plan
        self._slicer = slicer
        self._source = source
        self.reader = reader
        self.conversation = conversation
        self._judge = Judge(plan, step)
        self._exhausted = False
        self._checksums = [leaf.name for leaf in plan.leaves]
        self._varying = [i for i, leaf in enumerate(plan.leaves) if None in leaf.row_shape]
        self._shapes: list[Any] = [leaf.row_shape for leaf in plan.outputs]
        placement = plan.placement
        self.client = placement.client
        self._size = len(placement.group.rows)
        leader, *followers = placement.group.clients
        self._leader = placement.client if source.repeatable else leader
        self._followers = [] if source.repeatable else followers

    @property
    def wait(self) -> Wait | None:
        waiters = (self.conversation, self.reader)
        return next((wait for waiter in waiters if waiter and (wait := waiter.wait)), None)

    def shake_hands(self, settings: dict[str, Json]) -> None:
        """Raises on every client unless all describe this pass alike."""
        if self.conversation:
            difference, _ = self.conversation.consult(
                settings, lambda told: dict.fromkeys(told, compare_settings(told))
            )
            if difference:
                raise InputError(difference)

    def make(self) -> Step:
        chunk = self._read()
        vote = self._vote(chunk)
        read_at = time.perf_counter()
        verdict, slowest = self._agree(vote)
        if verdict.error:
            raise (ShapeError if verdict.bad_shape else InputError)(verdict.error)
        if not verdict.rows:
            self._audit()
            return Step(0, None, [], read_at, slowest, verdict.unread)
        self._checksums = verdict.checksums or self._checksums
        for index, shape in zip(self._varying, verdict.shapes, strict=True):
            self._shapes[index] = tuple(shape)
        return Step(verdict.rows, chunk, self._slices(chunk, verdict.count), read_at, slowest)

    def peer_error(self, error: BaseException) -> str:
        """What the other clients are told of this one's `error`."""
        return f"The input of client {self.client} failed with {type(error).__name__}: {error}"

    def _read(self) -> Chunk | None:
        if self.reader is None or self._exhausted:
            return None
        chunk = self.reader.read()
        self._exhausted = chunk is None
        return chunk

    def _vote(self, chunk: Chunk | None) -> Vote:
        if chunk is None:
            return {"count": 0, "order": NO_MORE_ROWS} if self.reader else {}
        vote: Vote = {"count": chunk.count}
        if self._varying and chunk.leaves and chunk.count:
            vote["shapes"] = [self._longest(index, chunk.leaves[index]) for index in self._varying]
        if chunk.order is not None:
            vote["order"] = chunk.order
        if chunk.whole is not None:
            vote["checksums"] = {
                plan.name: (leaf_fingerprint(leaf), _varies(leaf))
                for plan, leaf in zip(self._plan.leaves, chunk.whole, strict=True)
                if plan.name in self._checksums
            }
            chunk.whole = None
        return vote

    def _longest(self, index: int, leaf: Leaf) -> tuple[int, ...]:
        plan = self._plan.leaves[index]
        if isinstance(leaf, RaggedRows) and not plan.padded and np.ptp(leaf.shapes, axis=0).any():
            raise unequal_rows(plan.name, leaf.shapes.tolist())
        return padding.longest(leaf)

    def _agree(self, vote: Vote) -> tuple[Verdict, int | None]:
        if self.conversation is None:
            verdict, counts = self._judge.decide({0: vote})
            verdict.count = counts[0]
            return verdict, None
        answer, slowest = self.conversation.consult(vote, self._answers)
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
        tally = self.reader.tally() if self.reader else None
        if self.conversation:
            loss, _ = self.conversation.consult(
                tally, lambda told: dict.fromkeys(told, audit([t for t in told.values() if t]))
            )
        else:
            loss = audit([tally])
        if loss:
            raise InputError(loss)

    def _slices(self, chunk: Chunk | None, count: int) -> list[list[Any]]:
        plan, client = self._plan, self.client
        cuts = self._slicer.cuts(client, self._shapes)
        if self._leader == client:
            leaves = self._padded(chunk)
            for follower in self._followers:
                theirs = zip(self._slicer.cuts(follower, self._shapes), leaves, strict=False)
                assert self.conversation
                self.conversation.send(
                    follower, wire.dump(leaf[index] for c, leaf in theirs for index in c.windows)
                )
            pieces = [cut.pieces(leaf) for cut, leaf in zip(cuts, leaves, strict=False)]
        else:
            assert self.conversation
            message = wire.Parser(self.conversation.receive(self._leader))
            pieces = [
                [message.array(cut.shape, leaf.dtype) for _ in cut.windows]
                for cut, leaf in zip(cuts, plan.leaves, strict=False)
            ]
        if plan.options.pads_last_batch:
            pieces.append(cuts[-1].pieces(np.arange(self._size) < count))
        slices = []
        for cut, arrays in zip(cuts, pieces, strict=True):
            tensors = [_tf.eager.alias(array) for array in arrays]
            slices.append([tensors[piece] for piece in cut.piece_of_device])
        return slices

    def _padded(self, chunk: Chunk | None) -> list[Array]:
        plans = self._plan.leaves
        if chunk and chunk.count and chunk.leaves:
            leaves = chunk.leaves
        else:
            leaves = [np.empty([0] * len(leaf.spec), leaf.dtype) for leaf in plans]
        return [
            padding.pad_leaf(leaf, self._size, shape, plan.fill)
            for leaf, shape, plan in zip(leaves, self._shapes, plans, strict=False)
        ]


def _varies(leaf: Leaf) -> bool:
    if isinstance(leaf, RaggedRows):
        return bool(np.ptp(leaf.shapes, axis=0).any()) or _varies(
            leaf.values.reshape(len(leaf.shapes), -1)
        )
    first = leaf_fingerprint(leaf[:1])
    return any(leaf_fingerprint(leaf[row : row + 1]) != first for row in range(1, len(leaf)))
