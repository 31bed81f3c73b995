"""What can be told of a tf.data pipeline's data without running it."""

import contextlib
import os
import warnings
import zlib

import numpy as np
import tensorflow as tf

from ... import _tf
from ..._tf.stages import Stage
from ...batches.checksums import leaf_fingerprint
from ...core.types import Json
from .traits import digest

# Strings longer than this are data, not the names of files.
_LONGEST_NAME = 4096
_SAMPLE = 16
_LENGTHS = {"-1": "infinite", "-2": "unknown"}


def describe(root: Stage) -> dict[str, Json]:
    """The keys of a state that tell its data from other data."""
    names, samples = [], []
    for stage in root.walk():
        for tensor in _dense(stage):
            if stage.kind == "TensorSlice" and _lists_names(tensor):
                names += tensor.numpy().tolist()
            else:
                rows = tf.gather(tensor, _spread(len(tensor))) if tensor.ndim else tensor[None]
                samples.append(b"%d %d" % (tensor.shape.num_elements(), _checksum(rows)))
    short = list(map(os.path.basename, names))
    ordered = sorted(names, key=os.path.basename)
    return {
        "files": f"{len(names)} with checksum {digest(sorted(names))}" if names else None,
        "contents": {
            "names": digest(sorted(short)),
            "order": digest(short),
            "sizes": [_size(ordered[at]) for at in _spread(len(names))],
            "sample": digest(samples),
        },
    }


def compare(state: dict[str, Json], here: dict[str, Json], check: bool) -> str | None:
    """Refuses other data. Returns why the saved iterator cannot be used, if so."""
    theirs, ours = state.get("contents"), here["contents"]
    for key in ("length", "files"):
        moved = key == "files" and (not check or (theirs and theirs["names"] == ours["names"]))
        if state[key] != here[key] and not moved:
            saved, found = (_LENGTHS.get(str(side[key]), side[key]) for side in (state, here))
            raise ValueError(
                f"The state is from other data: a dataset with {key} {saved}, where this one "
                f"has {found}. Load it into the dataset it came from."
            )
    if state["files"] != here["files"]:
        return "The state is from files with other paths"
    snapshot = state.get("snapshot")
    # A list that has been read to its end, into a shuffle's buffer, may have any order.
    if theirs and theirs["order"] != ours["order"] and snapshot and snapshot["listing"]:
        return "The state is from the same files in another order"
    return None


def warn_if_changed(theirs: dict[str, Json] | None, ours: dict[str, Json]) -> None:
    """Only a warning, since values in memory may be random, and files may have been repaired."""
    sizes = zip(theirs["sizes"], ours["sizes"], strict=True) if theirs else ()
    if theirs and (theirs["sample"] != ours["sample"] or any(a != b for a, b in sizes if a and b)):
        warnings.warn(
            "The state is from other data: the fingerprint of the pipeline's tensors or of its "
            "files' sizes has changed, so rows may be lost or repeated. If the data was repaired, "
            "pass check_data=False.",
            stacklevel=1,
        )


def in_any_order(root: Stage) -> str:
    """A checksum of all rows in memory, which tells a client's own part from the whole."""
    sums = [
        sum(map(zlib.crc32, map(os.path.basename, np.ravel(tensor.numpy()))))
        if tensor.dtype == tf.string
        else int(np.ravel(_tf.eager.view(tensor)).view(np.uint8).sum(dtype=np.uint64))
        for stage in root.walk()
        for tensor in _dense(stage)
    ]
    return digest([b"%d" % total for total in sums])


def _dense(stage: Stage) -> list[tf.Tensor]:
    return [tensor for tensor in stage.tensors if tensor.dtype not in (tf.variant, tf.resource)]


def _lists_names(tensor: tf.Tensor) -> bool:
    listed = tensor.dtype == tf.string and tensor.ndim == 1 and len(tensor)
    return bool(listed) and len(tensor[0].numpy()) <= _LONGEST_NAME


def _spread(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, _SAMPLE), dtype=np.int64)


def _checksum(rows: tf.Tensor) -> int:
    values = _tf.eager.view(rows)
    if values.dtype.hasobject:
        values = np.array(list(map(os.path.basename, values.flat)), object)
    return leaf_fingerprint(values)


def _size(name: bytes) -> int | None:
    """Of a local file. A remote one is not asked for, since that could take long."""
    with contextlib.suppress(OSError, ValueError):
        return os.path.getsize(name) if os.path.isfile(name) else None
    return None
