"""What the clients decide together: that they fit, and each step's rows, shapes or end.

These are pure functions of what the clients told. One client asks them too, of itself alone.
"""

import dataclasses
from typing import TypedDict

from ..core.errors import InputError, ShapeError
from ..core.types import Json
from ..mesh.plan import Plan

# The order of a reader that has ended, which differs from that of any reader that gives one.
NO_MORE_ROWS = "no more rows"


class Vote(TypedDict, total=False):
    """What one client has for one step."""

    count: int  # real rows of its group; absent on a client that does not read
    shapes: list[tuple[int, ...]]  # its longest row, for each leaf of unknown size
    order: str
    checksums: dict[str, tuple[int, bool]]  # under DATA: leaf -> checksum, and whether it varies


@dataclasses.dataclass(slots=True)
class Verdict:
    rows: int = 0  # real rows in the global batch; 0 ends the epoch
    count: int = 0  # those of the addressed client's group
    shapes: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    checksums: list[str] | None = None  # the leaves that have agreed in every step so far
    unread: list[int] | None = None  # at a "drop" end, the clients that still had a full share
    error: str | None = None
    bad_shape: bool = False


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
            plan.step_shape(leaf, [shapes[index] for shapes in told])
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
        if not differing or self._proven.intersection(agreeing):
            return agreeing
        raise InputError(
            f"The clients disagree on the order of the rows at step {self._step}: "
            f"{', '.join(differing)} differs between client {root} and client "
            f"{min(differing.values())}, and no leaf that varies from row to row agrees. The DATA "
            "policy needs the same order everywhere: seed every shuffle and keep the pipeline "
            f"deterministic, or add an id leaf if all the others are randomly augmented. {_OFF}"
        )
