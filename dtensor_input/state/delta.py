"""What changed in a state since it was last looked at.

A snapshot is a private copy of a state that nothing ever changes. Successive snapshots share
whatever stayed the same, and share immutable leaves with the live state, so an object that is
still the same object needs no comparing.
"""

import collections
import copy
import itertools
import math
import operator
import pickle
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ..core.types import Array
from .values import encode

Path: TypeAlias = tuple[Any, ...]
# A path of keys and indices, an action on the value there, and the action's argument:
#   "set"      the new value
#   "remove"   None; the tombstone of a key
#   "order"    a dict's keys, in their new order
#   "splice"   (length to keep, items to append) of a list or tuple
#   "patch"    (indices, words) of an array's bytes
#   "members"  (removed, added) of a set
Change: TypeAlias = tuple[Path, str, Any]

# Among these types equal values are the same value, unlike 1, 1.0 and True, or 0.0 and -0.0.
_EXACT = frozenset({int, str, bytes, type(None)})
_IMMUTABLE = _EXACT | {bool, float, complex, range}
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_PATCH_FROM = 256  # bytes


def snapshot(value: Any) -> Any:
    """A copy of `value` that shares nothing mutable with it."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        if _IMMUTABLE.issuperset(map(type, value)):
            return kind(value)
        return _sequence_like(value, list(map(snapshot, value)))
    return np.array(value, order="C") if _is_dense(value) else copy.deepcopy(value)


def diff(old: Any, live: Any) -> tuple[Any, list[Change]]:
    """A snapshot of `live`, and the changes that make it from the snapshot `old`."""
    changes: list[Change] = []
    return _diff(old, live, (), changes), changes


def apply(old: Any, changes: Sequence[Change]) -> Any:
    """The snapshot that `changes` make from `old`, which stays as it is."""
    return _apply(old, changes, 0) if changes else old


def _diff(old: Any, live: Any, path: Path, changes: list[Change]) -> Any:
    if old is live:
        return old
    kind = type(live)
    if kind is type(old):
        if kind in _DICTS and _has_paths(old, live):
            return _diff_dict(old, live, path, changes)
        if kind is list or kind is tuple:
            return _diff_sequence(old, live, path, changes)
        if kind is set and _EXACT.issuperset(map(type, itertools.chain(old, live))):
            if old == live:
                return old
            changes.append((path, "members", (old - live, live - old)))
            return set(live)
        if _is_dense(live) and (old.dtype, old.shape) == (live.dtype, live.shape):
            return _diff_array(old, live, path, changes)
        if _same(old, live):
            # The live object is kept where it can be, so that the next look finds it identical.
            return live if kind in _IMMUTABLE else old
    return _replace(live, path, changes)


def _replace(live: Any, path: Path, changes: list[Change]) -> Any:
    new = snapshot(live)
    changes.append((path, "set", new))
    return new


def _has_paths(old: Any, live: Any) -> bool:
    factories = (getattr(mapping, "default_factory", None) for mapping in (old, live))
    return operator.is_(*factories) and _EXACT.issuperset(map(type, itertools.chain(old, live)))


def _diff_dict(old: Any, live: Any, path: Path, changes: list[Change]) -> Any:
    new = copy.copy(live)
    for key, item in live.items():
        if key not in old:
            new[key] = _replace(item, (*path, key), changes)
        elif old[key] is not item:
            new[key] = _diff(old[key], item, (*path, key), changes)
    keys = list(live)
    if list(old) != keys:
        changes.extend(((*path, key), "remove", None) for key in old if key not in live)
        if [key for key in old if key in live] + [key for key in live if key not in old] != keys:
            changes.append((path, "order", keys))
    return new


def _diff_sequence(old: Any, live: Any, path: Path, changes: list[Change]) -> Any:
    new, kept, own = list(live), min(len(old), len(live)), list[Change]()
    for index in itertools.compress(itertools.count(), map(operator.is_not, old, live)):
        new[index] = _diff(old[index], live[index], (*path, index), own)
    if len(own) > max(kept // 2, 8) and {int, float}.issuperset(map(type, live)):
        # As when all items moved up by one: their paths would outweigh them.
        return _replace(live, path, changes)
    changes += own
    if len(old) != len(live):
        new[kept:] = appended = snapshot(new[kept:])
        changes.append((path, "splice", (kept, appended)))
    return _sequence_like(live, new)


def _sequence_like(live: Any, items: list[Any]) -> Any:
    if type(live) is list:
        return items
    return live if all(map(operator.is_, live, items)) else tuple(items)


def _diff_array(old: Array, live: Array, path: Path, changes: list[Change]) -> Any:
    words = _words(live)
    changed = np.flatnonzero(_words(old) != words)
    if not changed.size:
        return old
    if live.nbytes < _PATCH_FROM or changed.size * (8 + words.itemsize) > live.nbytes // 2:
        return _replace(live, path, changes)
    changes.append((path, "patch", (changed, words[changed])))
    return snapshot(live)


def _is_dense(value: Any) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject and value.itemsize > 0


def _words(array: Array) -> Array:
    """The array's bytes as integers: NaN must equal itself, and -0.0 differ from 0.0."""
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return flat.view(f"u{math.gcd(array.nbytes, 8)}")


def _same(old: Any, live: Any) -> bool:
    """For two values of one type. In doubt it says no, which only costs bytes."""
    kind = type(live)
    if kind in _EXACT or kind is bool or kind is bytearray:
        return old == live
    if kind is float:
        return old.hex() == live.hex()
    try:
        # A tensor's pickle holds its address.
        form = encode if kind.__module__ == "torch" else pickle.dumps
        return form(old) == form(live)
    except Exception:
        return False


def _apply(old: Any, changes: Sequence[Change], depth: int) -> Any:
    here = {action: argument for path, action, argument in changes if len(path) == depth}
    # Arguments are copied, as they may lie in a worker's shared memory.
    if "set" in here:
        return snapshot(here["set"])
    if "patch" in here:
        new, (indices, words) = snapshot(old), here["patch"]
        _words(new)[indices] = words
        return new
    if "members" in here:
        removed, added = here["members"]
        return (old - removed) | added
    below = collections.defaultdict(list)
    for change in changes:
        if len(change[0]) > depth:
            below[change[0][depth]].append(change)
    new = list(old) if type(old) is tuple else copy.copy(old)
    for key, inner in below.items():
        path, action, argument = inner[0]
        if len(path) == depth + 1 and action == "remove":
            del new[key]
        elif len(path) == depth + 1 and action == "set":
            new[key] = snapshot(argument)
        else:
            new[key] = _apply(old[key], inner, depth + 1)
    if "order" in here:
        for key in here["order"]:
            new[key] = new.pop(key)
    if "splice" in here:
        kept, appended = here["splice"]
        new[kept:] = snapshot(appended)
    return tuple(new) if type(old) is tuple else new
