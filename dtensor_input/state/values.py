"""Python and NumPy values as JSON and back, exactly and without pickle.

None, bools, short ints, finite floats, strings and lists stand for themselves. Anything else is
an object with one key, which names its type. docs/streams.md lists them.
"""

import base64
import collections
import math
import re
import reprlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..core.types import Array, Json

# Containers within containers. A level takes up to three levels of JSON.
MAX_DEPTH = 64

# Beyond this, JSON tools that hold numbers as doubles would round.
_PLAIN_INT = 2**53
_SURROGATE = re.compile("[\ud800-\udfff]")
_DTYPE = re.compile(r"[<>|][biufcSUVmM]\d{1,9}(\[\w{1,16}\])?", re.ASCII)
_COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}
_MAPPINGS: dict[type, str] = {
    dict: "dict",
    collections.OrderedDict: "OrderedDict",
    collections.Counter: "Counter",
}
_FACTORIES = {kind.__name__: kind for kind in (bool, bytes, dict, float, int, list, set, str)}


def encode(value: Any, name: str = "state") -> Json:
    """`value` as JSON that shares nothing mutable with it. Errors call it `name`."""
    return Encoder()(value, name)


def decode(data: Json) -> Any:
    """The value that `encode` was given. Anything `encode` cannot have made is a ValueError."""
    try:
        return _decode(data, 0)
    except RecursionError:
        raise ValueError(f"A saved value is nested more than {MAX_DEPTH} levels deep.") from None
    except (TypeError, ValueError, LookupError, ArithmeticError, ImportError) as fault:
        raise ValueError(f"A saved value is malformed: {fault}") from None


class _Unsupported(Exception):
    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.path: list[Any] = []  # innermost key first


class Encoder:
    """`encode` for values that are never changed in place, and that recur from save to save."""

    def __init__(self) -> None:
        self._before: dict[int, tuple[Any, str]] = {}
        self._now: dict[int, tuple[Any, str]] = {}

    def next_save(self) -> None:
        """Forgets the bytes and arrays that the last save did not hold."""
        self._before, self._now = self._now, {}

    def __call__(self, value: Any, name: str = "state") -> Json:
        try:
            return self._encode(value, 0)
        except _Unsupported as fault:
            path = name + "".join(f"[{reprlib.repr(key)}]" for key in reversed(fault.path))
            raise TypeError(
                f"{path} is {fault}, which cannot be saved. Use None, numbers, strings, bytes, "
                "NumPy arrays, and plain lists, tuples, sets, deques and dicts of them."
            ) from None
        except RecursionError:
            raise ValueError(
                f"{name} is nested more than {MAX_DEPTH} levels deep, or contains itself, so it "
                "cannot be saved. Flatten it."
            ) from None

    def _encode(self, value: Any, depth: int) -> Json:
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if abs(value) <= _PLAIN_INT else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is str:
            # JSON would join two lone surrogates into one character.
            if value.isascii() or not _SURROGATE.search(value):
                return value
            return {"str": _text(value.encode("utf-8", "surrogatepass"))}
        if kind is bytes or kind is bytearray:
            return {kind.__name__: self._base64(value)}
        if depth >= MAX_DEPTH:
            raise RecursionError
        if kind is list:
            return self._items(enumerate(value), depth)
        if kind in _COLLECTIONS:
            items = self._items(enumerate(value), depth)
            # A set's order differs from process to process.
            return {_COLLECTIONS[kind]: items if kind is tuple else sorted(items, key=repr)}
        if kind in _MAPPINGS:
            return {_MAPPINGS[kind]: self._pairs(value, depth)}
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [value.default_factory.__name__, self._pairs(value, depth)]}
        if kind is collections.deque:
            return {"deque": [value.maxlen, self._items(enumerate(value), depth)]}
        if kind is complex:
            return {"complex": self._items(enumerate((value.real, value.imag)), depth)}
        if kind is range:
            return {"range": self._items(enumerate((value.start, value.stop, value.step)), depth)}
        if kind is np.ndarray or kind is np.memmap:
            return {"array": self._array(value, depth)}
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value), depth)}
        torch = sys.modules.get("torch")
        if torch and kind is torch.Tensor and value.layout is torch.strided:
            flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
            data = _text(flat.view(torch.uint8).numpy().data)
            return {"torch": [str(value.dtype).removeprefix("torch."), list(value.shape), data]}
        raise _Unsupported(f"of type {kind.__module__}.{kind.__qualname__}")

    def _items(self, items: Iterable[tuple[Any, Any]], depth: int) -> list[Json]:
        encoded = []
        for key, item in items:
            try:
                encoded.append(self._encode(item, depth + 1))
            except _Unsupported as fault:
                fault.path.append(key)
                raise
        return encoded

    def _pairs(self, mapping: Any, depth: int) -> list[Json]:
        keys = self._items(((key, key) for key in mapping), depth)
        return [list(pair) for pair in zip(keys, self._items(mapping.items(), depth), strict=True)]

    def _array(self, array: Array, depth: int) -> list[Json]:
        dtype, shape = array.dtype, list(array.shape)
        if dtype.kind in "OT":
            return [dtype.kind, shape, self._items(enumerate(array.flat), depth)]
        if dtype.hasobject:
            raise _Unsupported(f"an array of dtype {dtype}")
        if dtype.names is not None:
            name = self._encode(np.lib.format.dtype_to_descr(dtype), depth + 1)
        else:
            name = dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype.str
        return [name, shape, self._base64(array)]

    def _base64(self, data: bytes | bytearray | Array) -> str:
        known = self._now.get(id(data)) or self._before.get(id(data))
        text = (
            known[1] if known else _text(data.tobytes() if isinstance(data, np.ndarray) else data)
        )
        # Holding `data` keeps its id from being used again.
        self._now[id(data)] = data, text
        return text


def _text(data: Any) -> str:
    return base64.b64encode(data).decode("ascii")


def _decode(data: Json, depth: int) -> Any:
    kind = type(data)
    if data is None or kind in (bool, int, float, str):
        return data
    if kind is list:
        return _list(data, depth)
    if kind is not dict or len(data) != 1 or next(iter(data)) not in _DECODERS:
        raise ValueError(f"{reprlib.repr(data)} is of no known type.")
    ((tag, body),) = data.items()
    return _DECODERS[tag](body, depth)


def _checked(data: Json, kind: type) -> Any:
    if type(data) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {reprlib.repr(data)}.")
    return data


def _list(data: Json, depth: int) -> list[Any]:
    if depth >= MAX_DEPTH:
        raise RecursionError
    return [_decode(item, depth + 1) for item in _checked(data, list)]


def _dict(data: Json, depth: int) -> dict[Any, Any]:
    if depth >= MAX_DEPTH:
        raise RecursionError
    return dict(_list(pair, depth) for pair in _checked(data, list))


def _bytes(data: Json) -> bytes:
    return base64.b64decode(_checked(data, str), validate=True)


def _shape(data: Json) -> list[int]:
    if len(_checked(data, list)) > 64 or not all(0 <= _checked(n, int) < 2**63 for n in data):
        raise ValueError(f"{reprlib.repr(data)} is not a shape.")
    return data


def _dtype(name: Json, depth: int) -> np.dtype[Any]:
    if not isinstance(name, str):
        fields = _list(name, depth + 1)
        # NumPy's parser of dtype strings is lenient, so it sees none that we did not write.
        _check_fields(fields)
        return np.lib.format.descr_to_dtype(fields)
    if _DTYPE.fullmatch(name):
        return np.dtype(name)
    import ml_dtypes  # comes with TensorFlow

    scalar = getattr(ml_dtypes, name, None)
    if not (isinstance(scalar, type) and issubclass(scalar, np.generic)):
        raise ValueError(f"{reprlib.repr(name)} is not a dtype.")
    return np.dtype(scalar)


def _check_fields(fields: list[Any]) -> None:
    for field in fields:
        kind = _checked(field, tuple)[1]
        if isinstance(kind, list):
            _check_fields(kind)
        elif not _DTYPE.fullmatch(kind):
            raise ValueError(f"{reprlib.repr(kind)} is not a dtype.")


def _from_array(body: Json, depth: int) -> Array:
    name, shape, data = _checked(body, list)
    size = math.prod(_shape(shape))
    if name in ("O", "T"):
        items = _list(data, depth)
        flat = np.fromiter(items, object, len(items))
        return (flat if name == "O" else flat.astype("T")).reshape(shape)
    dtype, raw = _dtype(name, depth), bytearray(_bytes(data))
    if len(raw) != size * dtype.itemsize or (size > 1 and not dtype.itemsize):
        raise ValueError(f"{len(raw)} bytes are not an array {shape} of {dtype}.")
    return np.ndarray(shape, dtype, raw)


def _from_scalar(body: Json, depth: int) -> Any:
    return _from_array(body, depth).reshape(())[()]


def _from_torch(body: Json, depth: int) -> Any:
    name, shape, data = _checked(body, list)
    shape, raw = _shape(shape), bytearray(_bytes(data))
    import torch

    dtype = _checked(vars(torch).get(name), torch.dtype)
    if len(raw) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(raw)} bytes are not a tensor {shape} of {dtype}.")
    try:
        flat = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
        return flat.reshape(shape)
    except RuntimeError as fault:
        raise ValueError(fault) from None


def _from_deque(body: Json, depth: int) -> Any:
    maxlen, items = _checked(body, list)
    return collections.deque(_list(items, depth), maxlen)


def _from_defaultdict(body: Json, depth: int) -> Any:
    factory, pairs = _checked(body, list)
    return collections.defaultdict(_FACTORIES[factory], _dict(pairs, depth))


_DECODERS: dict[str, Callable[[Json, int], Any]] = {
    "int": lambda body, _: int(body, 16),
    "float": lambda body, _: float(_checked(body, str)),
    "str": lambda body, _: _bytes(body).decode("utf-8", "surrogatepass"),
    "bytes": lambda body, _: _bytes(body),
    "bytearray": lambda body, _: bytearray(_bytes(body)),
    "complex": lambda body, depth: complex(*_list(body, depth)),
    "range": lambda body, depth: range(*_list(body, depth)),
    "tuple": lambda body, depth: tuple(_list(body, depth)),
    "set": lambda body, depth: set(_list(body, depth)),
    "frozenset": lambda body, depth: frozenset(_list(body, depth)),
    "deque": _from_deque,
    "dict": _dict,
    "OrderedDict": lambda body, depth: collections.OrderedDict(_dict(body, depth)),
    "Counter": lambda body, depth: collections.Counter(_dict(body, depth)),
    "defaultdict": _from_defaultdict,
    "array": _from_array,
    "scalar": _from_scalar,
    "torch": _from_torch,
}
