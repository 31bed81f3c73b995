"""An ordered exchange among the clients of a mesh: one pass over a dataset, a gather or a save."""

import collections
import contextlib
import itertools
import json
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from ..config.job import ENV_TOKEN
from ..core.errors import InputError
from ..core.types import Json, Wait
from . import store
from .mailbox import PIECE_BYTES, job_mailbox

_PEER_ERROR = -1
_addresses: dict[int, str] = {}
_serials: dict[str, "itertools.count[int]"] = collections.defaultdict(itertools.count)


class Conversation:
    """The n-th conversation of a `kind` on one client meets the n-th on the others.

    One thread talks; any may `interrupt`. Without a `timeout`, whoever watches `wait` keeps time.
    """

    def __init__(
        self, kind: str, client: int, clients: Sequence[int], timeout: float | None = None
    ) -> None:
        self.client = client
        self.clients = clients
        self.wait: Wait | None = None
        self._kind = kind
        self._timeout = timeout
        name = f"{kind}/{zlib.crc32(repr(tuple(clients)).encode()):x}"
        self._topic = f"{name}/{next(_serials[name])}"
        self._mailbox = job_mailbox()
        self._inbox = self._mailbox.inbox(self._topic)
        self._inbox.status = lambda: wait.what if (wait := self.wait) else ""
        self._peer = client
        self._sent: collections.Counter[int] = collections.Counter()
        self._received: collections.Counter[int] = collections.Counter()
        self._interrupted = False

    def send(self, peer: int, message: bytes) -> None:
        """Returns once `peer` has the message, so this process may then exit."""
        self._begin_wait(peer)
        # A piece shorter than the limit, if need be an empty one, is the last.
        for start in range(0, len(message) + 1, PIECE_BYTES):
            self._put(peer, self._sent[peer], message[start : start + PIECE_BYTES])
            self._sent[peer] += 1
        self.wait = None

    def receive(self, peer: int) -> bytes:
        self._begin_wait(peer)
        pieces = [self._take(peer)]
        while len(pieces[-1]) == PIECE_BYTES:
            pieces.append(self._take(peer))
        self.wait = None
        return b"".join(pieces)

    def consult(
        self, own: Json, decide: Callable[[dict[int, Json]], dict[int, Json]]
    ) -> tuple[Json, int]:
        """Every client tells the first one something, and `decide` there answers each.

        Returns this client's answer, and the other client that was waited for the longest.
        """
        root, *others = self.clients
        if self.client != root:
            self.send(root, json.dumps(own).encode())
            answer, slowest = json.loads(self.receive(root))
            return answer, root if slowest == self.client else slowest
        told, waited = {root: own}, {root: 1e-3}
        for peer in others:
            start = time.monotonic()
            told[peer] = json.loads(self.receive(peer))
            waited[peer] = time.monotonic() - start
        answers = decide(told)
        slowest = max(waited, key=waited.__getitem__)
        for peer in others:
            self.send(peer, json.dumps([answers[peer], slowest]).encode())
        return answers[root], max(others, key=waited.__getitem__)

    def explain(self) -> str:
        """What the awaited client is doing, as far as it says within a moment."""
        peer = self._peer
        if peer not in _addresses:
            return f"Client {peer} has made no DTensorDataset yet."
        try:
            status = self._mailbox.status(_addresses[peer], self._topic, 0.5)
        except grpc.RpcError:
            return f"Client {peer} does not answer at {_addresses[peer]}: it is dead or frozen."
        if status:
            return f"Client {peer} is itself waiting for {status}."
        return (
            f"Client {peer} is alive, but slow or not at this {self._kind}: all clients must "
            "call iter, next, to_numpy and Checkpoint.save alike."
        )

    def interrupt(self) -> None:
        self._interrupted = True
        with self._inbox.changed:
            self._inbox.changed.notify_all()

    def leave(self, reason: str | None = None) -> None:
        """Ends the conversation. With a `reason`, clients that still wait on this one raise it."""
        self._mailbox.discard(self._topic)
        if reason is None:
            return
        peers = self.clients[1:] if self.client == self.clients[0] else self.clients[:1]
        for peer in {*peers, *self._sent}:
            if address := _addresses.get(peer) or store.peek(f"mailbox/{peer}"):
                with contextlib.suppress(grpc.RpcError):
                    self._mailbox.put(
                        address, self._topic, self.client, _PEER_ERROR, reason.encode(), 0.5
                    )

    def _begin_wait(self, peer: int) -> None:
        self._peer = peer
        self.wait = Wait("client", f"client {peer}")
        while peer not in _addresses:
            self._check(peer)
            if address := store.peek(f"mailbox/{peer}"):
                _addresses[peer] = address

    def _check(self, peer: int) -> None:
        """Raises if there is no point in waiting any longer for `peer`."""
        if (peer_error := self._inbox.pieces.get((peer, _PEER_ERROR))) is not None:
            raise PeerError(bytes(peer_error).decode())
        if self._interrupted:
            raise InputError(f"Closed while waiting for client {peer}.")
        if self._timeout and self.wait and time.monotonic() - self.wait.since > self._timeout:
            raise InputError(
                f"Gave up after {self._timeout:g} s of waiting for client {peer}. {self.explain()}"
            )

    def _put(self, peer: int, number: int, piece: bytes) -> None:
        for attempt in itertools.count():
            # Each try may take longer, so that a large piece gets over a slow link in the end.
            seconds = min(2.0**attempt, 60) * (1 + len(piece) / 1e7)
            try:
                self._mailbox.put(
                    _addresses[peer], self._topic, self.client, number, piece, seconds
                )
                return
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise InputError(
                        f"Client {peer} refuses the token of client {self.client}. "
                        f"Set {ENV_TOKEN} to the same value on every host, or on none."
                    ) from None
            self._check(peer)
            time.sleep(0.05)

    def _take(self, peer: int) -> Any:
        key = (peer, self._received[peer])
        with self._inbox.changed:
            while key not in self._inbox.pieces:
                self._check(peer)
                self._inbox.changed.wait(0.1 if self._timeout else None)
            self._received[peer] += 1
            return self._inbox.pieces.pop(key)


class PeerError(InputError):
    """Another client's reason for leaving, which is passed on as it is."""
