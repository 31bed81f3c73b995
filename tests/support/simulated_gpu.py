"""GPUs for a machine that has none: a TensorFlow device plug-in over ordinary memory. Needs gcc.

TensorFlow places ops on them, and copies to and from them, as it does with real ones. They have
only the kernels that compute nothing on a device (Identity, Send and Recv, control flow, int32
arithmetic), and no asynchronous streams. So they prove placement, never speed.

A process gets them from `load(count)`, or by starting with `environment(count)`.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".c")
_CACHE = Path(__file__).parent / "__pycache__"
_VARIABLE = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"


@functools.cache
def _build():
    root = Path(importlib.util.find_spec("tensorflow").origin).parent
    version = f"{root} {root.stat().st_mtime_ns}".encode() + _SOURCE.read_bytes()
    library = _CACHE / f"simulated_gpu_{hashlib.sha256(version).hexdigest()[:12]}.so"
    if not library.exists():
        _CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            built = Path(folder, library.name)
            command = ["gcc", "-O3", "-shared", "-fPIC", _SOURCE, "-o", built, f"-I{root}/include"]
            command += [f"-L{root}", "-l:libtensorflow_framework.so.2", f"-Wl,-rpath,{root}"]
            subprocess.run(command, check=True, timeout=120)
            built.replace(library)
    return library


def environment(count):
    """The variables that give a process `count` simulated GPUs, and hide any real ones."""
    return {_VARIABLE: str(_build()), "SIMULATED_GPUS": str(count), "CUDA_VISIBLE_DEVICES": ""}


def load(count):
    """Gives this process `count` simulated GPUs. It must come before any TensorFlow op."""
    from tensorflow.python.framework import load_library

    os.environ.update(environment(count))
    load_library.load_pluggable_device_library(os.environ.pop(_VARIABLE))


def _variable(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(_build()), name)


def counter(name):
    """`copies`, `copies_by_main_thread` or `copies_under_way`, from the host to the devices."""
    return _variable(name).value


@contextlib.contextmanager
def _setting(name, value):
    _variable(name).value = value
    try:
        yield
    finally:
        _variable(name).value = 0


def copies_take(seconds):
    return _setting("copy_microseconds", round(seconds * 1e6))


def copies_held():
    """Within this scope, no copy to a device finishes."""
    return _setting("copies_held", 1)
