"""Ordered messages among some clients, along a tree: one pass over a dataset, a gather or a save.

No client talks to more than a few others, however many there are.
"""

import collections
import contextlib
import itertools
import json
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import grpc

from ..config.job import ENV_TOKEN
from ..core.errors import InputError
from ..core.types import Json, Wait
from .transport import PIECE_BYTES, Transport

# Each branch costs a client two messages a step; 1,024 clients are 9 levels deep.
_FAN_OUT = 2
# Slices are large, so they are passed on only where a sender would need too many connections.
_SCATTER_FAN_OUT = 16
_PEER_ERROR = -1
_STATUS_SECONDS = 1.0


class PeerError(InputError):
    """Another client's reason for leaving, which is passed on as it is."""


class Tree:
    """One client's place among `clients`, which ascend after the first. Any run's first heads it.

    Runs keep the clients of one host together, and let a reduction see its values in order.
    """

    def __init__(self, clients: Sequence[int], client: int, fan_out: int) -> None:
        self.parent: int | None = None
        self.before = 0  # the clients ahead of this one
        while True:
            size = -(-(len(clients) - 1) // fan_out) or 1
            self.branches = [clients[at : at + size] for at in range(1, len(clients), size)]
            if clients[0] == client:
                break
            index = next(i for i, branch in enumerate(self.branches) if client <= branch[-1])
            self.parent, clients = clients[0], self.branches[index]
            self.before += 1 + index * size
        self.size = len(clients)  # this one and all below it
        self.children = [branch[0] for branch in self.branches]
        self.neighbours = self.children + ([] if self.parent is None else [self.parent])


class Exchange:
    """Meets the exchanges of the same `topic`, "kind/...", on the other `clients`.

    One thread talks; any may `interrupt`. Without a `timeout`, whoever watches `wait` keeps time.
    `routes` name the subsets for `scatter`, each with its sender first.
    """

    def __init__(
        self,
        transport: Transport,
        topic: str,
        clients: Sequence[int],
        timeout: float | None = None,
        routes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.client = client = transport.client
        self.wait: Wait | None = None
        self._transport, self._topic, self._timeout = transport, topic, timeout
        self._count = len(clients)
        self._tree = Tree(clients, client, _FAN_OUT)
        self._routes = {
            name: Tree(route, client, _SCATTER_FAN_OUT)
            for name, route in (routes or {}).items()
            if client in route
        }
        self._inbox = transport.inbox(topic)
        self._peer = client
        self._sent: collections.Counter[int] = collections.Counter()
        self._received: collections.Counter[int] = collections.Counter()
        self._interrupted = False

    def reduce(
        self, own: Json, merge: Callable[[Json, Json], Json], decide: Callable[[Json], Json]
    ) -> tuple[Json, int | None]:
        """Merges all clients' values in order, and gives each what the first decides from that.

        Also returns the other client that was waited for the longest.
        """
        tree, waits = self._tree, []
        for child in tree.children:
            start = time.monotonic()
            theirs, slowest = json.loads(self._receive(child))
            waits.append((time.monotonic() - start, slowest))
            own = merge(own, theirs)
        waited, below = max(waits, default=(0.0, tree.parent))
        slowest = below if waited > 1e-3 else self.client
        if tree.parent is None:
            message = json.dumps([decide(own), slowest]).encode()
        else:
            self._send(tree.parent, json.dumps([own, slowest]).encode())
            message = self._receive(tree.parent)
        for child in tree.children:
            self._send(child, message)
        answer, slowest = json.loads(message)
        return answer, below if slowest == self.client else slowest

    def gather(self, own: bytes) -> list[bytes]:
        """On the first client, every client's part. Each returns only once that has them all."""
        parts = self._collect(own)
        if self._tree.parent is not None:
            self._receive(self._tree.parent)
        for child in self._tree.children:
            self._send(child, b"")
        return parts

    def all_gather(self, own: bytes) -> list[bytes]:
        """Every client's part, on every client."""
        tree, parts = self._tree, self._collect(own)
        if tree.parent is not None:
            rest = _split(self._receive(tree.parent), self._count - tree.size)
            parts = [*rest[: tree.before], *parts, *rest[tree.before :]]
        at = tree.before + 1
        for branch in tree.branches:
            self._send(branch[0], _join(parts[:at] + parts[at + len(branch) :]))
            at += len(branch)
        return parts

    def scatter(self, route: str, part_for: Callable[[int], bytes] | None = None) -> bytes:
        """The route's first client makes a part for each of the others, who return theirs."""
        tree, own = self._routes[route], b""
        if tree.parent is not None:
            own, *rest = _split(self._receive(tree.parent), tree.size)
            part_for = dict(zip(itertools.chain(*tree.branches), rest, strict=True)).__getitem__
        assert part_for
        for branch in tree.branches:
            self._send(branch[0], _join([part_for(client) for client in branch]))
        return own

    def explain(self) -> str:
        """Follows who waits for whom, to the client that holds up the rest."""
        peer, seen = self._peer, {self.client}
        while True:
            lead = "" if peer == self._peer else f"That in turn is held up by client {peer}. "
            if (address := self._transport.lookup(peer)) is None:
                return f"{lead}Client {peer} has made no DTensorDataset yet."
            try:
                awaited, reason = self._transport.status(peer, self._topic, _STATUS_SECONDS)
            except grpc.RpcError:
                # One that gave up a moment ago may have exited since.
                return self._hear_error(0.3) or (
                    f"{lead}Client {peer} does not answer at {address}: it is dead or frozen, or "
                    "cannot be reached by that name."
                )
            if reason:
                return reason
            if awaited is None or awaited in seen:
                return (
                    f"{lead}Client {peer} is alive, but slow or not at this "
                    f"{self._topic.partition('/')[0]}: all clients must call iter, next, to_numpy "
                    "and Checkpoint.save alike."
                )
            # Those nearer the top find out first and pass it on, which spares them a crowd.
            if awaited < peer and (reason := self._hear_error(0.3)):
                return reason
            seen.add(peer)
            peer = awaited

    def interrupt(self) -> None:
        self._interrupted = True
        with self._inbox.changed:
            self._inbox.changed.notify_all()

    def leave(self, reason: str | BaseException | None = None) -> None:
        """Ends the exchange. With a `reason`, clients that still wait on this one raise it."""
        if isinstance(reason, BaseException) and not isinstance(reason, PeerError):
            kind = type(reason).__name__
            reason = f"The input of client {self.client} failed with {kind}: {reason}"
        text = None if reason is None else str(reason)
        self._transport.close_topic(self._topic, text)
        if text is None:
            return
        message = text.encode(errors="backslashreplace")[:PIECE_BYTES]
        # The awaited one comes last: it may be frozen.
        peers = {peer for tree in (self._tree, *self._routes.values()) for peer in tree.neighbours}
        for peer in sorted(peers, key=lambda peer: peer == self._peer):
            if not self._peer_error(peer) and self._transport.lookup(peer):
                with contextlib.suppress(grpc.RpcError):
                    self._transport.put(peer, self._topic, _PEER_ERROR, message, _STATUS_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self.leave(error)

    def _collect(self, own: bytes) -> list[bytes]:
        """Passes up, and returns, the parts of this client and of all below it."""
        parts = [own]
        for branch in self._tree.branches:
            parts += _split(self._receive(branch[0]), len(branch))
        if self._tree.parent is not None:
            self._send(self._tree.parent, _join(parts))
        return parts

    def _send(self, peer: int, message: bytes) -> None:
        """Returns once `peer` has the message, so this process may then exit."""
        self._begin_wait(peer)
        while peer not in self._sent and self._transport.lookup(peer) is None:
            self._check(peer)
        # A piece shorter than the limit, if need be an empty one, is the last.
        for start in range(0, len(message) + 1, PIECE_BYTES):
            self._put(peer, message[start : start + PIECE_BYTES])
        self.wait = self._inbox.awaited = None

    def _receive(self, peer: int) -> bytes:
        self._begin_wait(peer)
        pieces = [self._take(peer)]
        while len(pieces[-1]) == PIECE_BYTES:
            pieces.append(self._take(peer))
        self.wait = self._inbox.awaited = None
        return b"".join(pieces)

    def _begin_wait(self, peer: int) -> None:
        self._peer = self._inbox.awaited = peer
        self.wait = Wait("client", f"client {peer}")

    def _peer_error(self, peer: int) -> str | None:
        piece = self._inbox.pieces.get((peer, _PEER_ERROR))
        return None if piece is None else bytes(piece).decode(errors="replace")

    def _hear_error(self, seconds: float) -> str | None:
        with self._inbox.changed:
            return self._inbox.changed.wait_for(lambda: self._peer_error(self._peer), seconds)

    def _check(self, peer: int) -> None:
        """Raises if there is no point in waiting any longer for `peer`."""
        if (reason := self._peer_error(peer)) is not None:
            raise PeerError(reason)
        if self._interrupted:
            raise InputError(f"Closed while waiting for client {peer}.")
        if self._timeout and self.wait and time.monotonic() - self.wait.since > self._timeout:
            raise InputError(
                f"Gave up after {self._timeout:g} s of waiting for client {peer}. {self.explain()}"
            )

    def _put(self, peer: int, piece: bytes) -> None:
        for attempt in itertools.count():
            # Each try may take longer, so that a large piece gets over a slow link in the end.
            seconds = min(2 ** min(attempt, 6), self._timeout or 60) * (1 + len(piece) / 1e7)
            try:
                self._transport.put(peer, self._topic, self._sent[peer], piece, seconds)
                self._sent[peer] += 1
                return
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise InputError(
                        f"Client {peer} refuses the token of client {self.client}. "
                        f"Set {ENV_TOKEN} to the same value on every host, or on none."
                    ) from None
            self._check(peer)
            time.sleep(0.05 * min(attempt + 1, 5))

    def _take(self, peer: int) -> memoryview:
        key, pieces = (peer, self._received[peer]), self._inbox.pieces

        with self._inbox.changed:
            while key not in pieces:
                self._check(peer)
                self._inbox.changed.wait(0.1 if self._timeout else None)
            self._received[peer] += 1
            return pieces.pop(key)


def _join(parts: Sequence[bytes]) -> bytes:
    """For a receiver that knows how many there are. One alone is not copied."""
    if len(parts) == 1:
        return parts[0]
    return b"".join((struct.pack(f"<{len(parts)}q", *map(len, parts)), *parts))


def _split(message: bytes, count: int) -> list[bytes]:
    if count == 1:
        return [message]
    bounds = itertools.accumulate(struct.unpack_from(f"<{count}q", message), initial=8 * count)
    return [message[start:stop] for start, stop in itertools.pairwise(bounds)]
