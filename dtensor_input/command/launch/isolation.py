"""Moves this process, and so all that it starts, into a network of its own."""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

from ..output import CommandError

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def isolate() -> None:
    """Call it before any thread starts: namespaces belong to threads."""
    if sys.platform != "linux":
        raise CommandError(f"isolate = true needs Linux, not {sys.platform}; remove it.")
    try:
        try:
            _unshare(_CLONE_NEWNET)
        except PermissionError:
            # A user namespace gives the right to make a network; the user's ids stay the same.
            user, group = os.geteuid(), os.getegid()
            _unshare(_CLONE_NEWUSER | _CLONE_NEWNET)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        with socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        raise CommandError(
            f"isolate = true, but this system refuses a private network namespace "
            f"({error.strerror}), so nothing was started. Allow user namespaces (a container's "
            "seccomp profile, AppArmor or the sysctl user.max_user_namespaces may forbid them), "
            "or remove isolate and use a firewall."
        ) from None


def can_isolate() -> bool:
    """Tries it in a child, since a refusal may leave a process half way."""
    if not (child := os.fork()):
        try:
            isolate()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _unshare(flags: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
