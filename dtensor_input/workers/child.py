"""What runs inside a worker process."""

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import sys
import threading
import time

from ..core.types import Array
from . import program
from .channel import Channel
from .codec import Codec
from .memory import Slots

_PR_SET_PDEATHSIG = 1


def main(parent: int, connection: int, handler: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _die_with(parent)
    os.set_inheritable(connection, False)
    channel = Channel(socket.socket(fileno=connection))
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(channel, handler)
    # The user's threads must not keep the process alive.
    os._exit(0)


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    # The kernel's signal also ends a worker that is stuck holding the interpreter lock.
    signalled = sys.platform == "linux" and not ctypes.CDLL(None).prctl(
        _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)
    )
    if not signalled or os.getppid() != parent:
        threading.Thread(target=watch, daemon=True).start()


def _serve(channel: Channel, descriptor: int) -> None:
    broken, codec, slots = None, Codec(), Slots()
    try:
        handler, classes = program.load(descriptor, channel.receive())
        codec = Codec(classes)
    except BaseException as error:
        error.add_note("Raised while a worker unpickled the data and its functions.")
        broken = codec.dump_error(error)
    channel.send(b"")  # ready
    while True:
        returned, request = pickle.loads(channel.receive())
        slots.release(returned)
        large: list[Array] = []
        try:
            failed, data = True, broken
            if not broken:
                failed, data = False, codec.dumps(handler(codec.loads(request)), large)
        except BaseException as error:
            failed, data, large = True, codec.dump_error(error), []
        _reply(channel, slots, failed, data, large)


def _reply(
    channel: Channel, slots: Slots, failed: bool, data: bytes | None, large: list[Array]
) -> None:
    use, descriptor, inline = None, None, []
    if large:
        try:
            use, descriptor = slots.place(large)
        except OSError:  # no room: slower, but right
            inline = [array.tobytes() for array in large]
    channel.send(pickle.dumps((failed, data, use, inline)), descriptor)
    if descriptor is not None:
        os.close(descriptor)
