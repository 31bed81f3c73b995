"""Requests, results and exceptions as bytes."""

import contextlib
import io
import pickle
import traceback
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from ..core.errors import InputError
from ..core.types import Array
from .memory import private_copy

# Smaller arrays go through the socket, so that keeping a batch's labels does not hold its slot.
SHARE_FROM = 1 << 14


class WorkerTraceback(Exception):
    """The cause given to a worker's exception, to show where it was raised."""


class Codec:
    """One pool's pickling. `classes` are the handler's, in the same order on both sides.

    They travel as numbers: cloudpickle would overwrite the methods of a class that comes back.
    """

    def __init__(self, classes: Sequence[type] = ()) -> None:
        self._classes = classes
        self._numbers = {id(kind): number for number, kind in enumerate(classes)}

    def dumps(self, value: Any, large: list[Array] | None = None) -> bytes:
        """Pickles `value`. Its large arrays are put in `large`, if given, and left out."""
        file = io.BytesIO()
        _Pickler(file, self._numbers, large).dump(value)
        return file.getvalue()

    def loads(self, data: bytes, large: Sequence[Array] = ()) -> Any:
        """Undoes `dumps`. `large` holds the bytes of each array that was left out."""
        return _Unpickler(data, self._classes, large).load()

    def dump_error(self, error: BaseException) -> bytes:
        text = "".join(traceback.format_exception(error)).rstrip()
        # Many exceptions do not survive pickling, for their constructor or their attributes.
        plain = {k: v for k, v in vars(error).items() if k == "__notes__"}
        for form in (
            error,
            _Bare(type(error), error.args, vars(error)),
            _Bare(type(error), (str(error),), plain),
        ):
            with contextlib.suppress(Exception):
                data = self.dumps(form)
                copy = self.loads(data)
                if type(copy) is type(error) and (form is not error or str(copy) == str(error)):
                    return pickle.dumps((data, text))
        return pickle.dumps((b"", text))

    def load_error(self, message: bytes) -> BaseException:
        data, text = pickle.loads(message)
        try:
            error = self.loads(data)
        except Exception:
            error = None
        # These would end the caller's loop, or program, as if nothing were wrong.
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            return InputError(f"A worker raised an exception:\n{text}")
        error.__cause__ = WorkerTraceback(f"in a worker process\n{text}")
        return error


class _Bare:
    """Pickles as an exception that is rebuilt without calling its constructor."""

    def __init__(self, kind: type, args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self._parts = kind, args, attributes

    def __reduce__(self) -> Any:
        return _bare_error, self._parts


def _bare_error(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, numbers: dict[int, int], large: list[Array] | None) -> None:
        super().__init__(file, protocol=5)
        self._numbers, self._large = numbers, large

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            dtype = value.dtype.str if value.dtype.isbuiltin == 1 else value.dtype
            if self._large is None or value.nbytes < SHARE_FROM:
                return _Context.array, (value.tobytes(), dtype, value.shape)
            self._large.append(value)
            return _Context.array, (len(self._large) - 1, dtype, value.shape)
        if value is _Context.array or value is _Context.known_class:
            return NotImplemented
        if id(value) in self._numbers:
            return _Context.known_class, (self._numbers[id(value)],)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, classes: Sequence[type], large: Sequence[Array]) -> None:
        super().__init__(io.BytesIO(data))
        self._context = _Context(classes, large)

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name.startswith("_Context."):
            return getattr(self._context, name.removeprefix("_Context."))
        return super().find_class(module, name)


class _Context:
    """Its methods are pickled as plain functions, and bound when unpickled.

    They are not the unpickler's own, whose memo would then be a cycle that holds on to a slot.
    """

    def __init__(self, classes: Sequence[type], large: Sequence[Array]) -> None:
        self._classes, self._large = classes, large

    def array(self, data: bytes | int, dtype: Any, shape: tuple[int, ...]) -> Array:
        raw: Any = self._large[data] if isinstance(data, int) else private_copy(data)
        return np.ndarray(shape, dtype, raw)

    def known_class(self, number: int) -> type:
        return self._classes[number]
