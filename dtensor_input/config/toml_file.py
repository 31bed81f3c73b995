"""Reads a TOML file within limits, and takes values from it with errors that name the key."""

import codecs
import difflib
import re
import tomllib
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

MAX_BYTES = 256 * 1024
MAX_NESTING = 8

# Every alternative also matches when left open, which keeps the scan linear.
_STRINGS_AND_COMMENTS = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f\ufffd]")


class ConfigError(ValueError):
    """A mistake in a job's configuration."""


def read_text(path: Path) -> str:
    """The file's text, whichever editor saved it."""
    try:
        # A pipe would block, and could not be read again by each client.
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path}: expected a TOML file, found a folder, pipe or device.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: larger than the limit of {MAX_BYTES // 1024} KiB.")
    return _decode(data)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if _nesting(text) > MAX_NESTING:
        raise ConfigError(f"{path}: nested deeper than the limit of {MAX_NESTING} levels.")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}.{_syntax_hint(text, error)}") from None


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bytes of a legacy encoding do no harm in a comment; `Section.text` refuses them in a value.
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    # With a final newline, tomllib gives a mistake on the last line its number too.
    return text.replace("\r\n", "\n").replace("\r", "\n") + "\n"


def _nesting(text: str) -> int:
    """Measures brackets and dotted keys, on which tomllib recurses or takes quadratic time."""
    deepest = depth = dots = 0
    for mark in re.findall(r"[][{}.=,\n]", _STRINGS_AND_COMMENTS.sub("", text)):
        depth = max(0, depth + (mark in "[{") - (mark in "]}"))
        dots = dots + 1 if mark == "." else 0
        deepest = max(deepest, depth + dots)
    return deepest


def _syntax_hint(text: str, error: ValueError) -> str:
    """Explains the usual slips. The line is not quoted: the file might be a token by mistake."""
    if "\0" in text:
        return " The file holds NUL bytes: save it as UTF-8."
    place = re.search(r"line (\d+), column (\d+)", str(error))
    if place:
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if found == "`":
            return " Remove the Markdown fence around the text."
        if not found.isascii():
            name = unicodedata.name(found, ascii(found))
            return f" The character there is {name}: type plain quotes, spaces and hyphens."
    if "Invalid value" in str(error):
        return ' Text needs "quotes"; true and false are written in lower case.'
    return ""


def _show(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    try:
        text = repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge number"
    return text if len(text) <= 80 else f"{text[:77]}..."


class Section:
    """One table of the file. A default of `...` makes a key required."""

    def __init__(self, path: Path, name: str, values: Mapping[str, Any]) -> None:
        self.path, self.name, self.values = path, name, values

    def error(self, key: str, problem: str) -> ConfigError:
        shown = key if key.isidentifier() and len(key) <= 80 else _show(key)
        return ConfigError(f"{self.path}: {self.name}{'.' if self.name else ''}{shown} {problem}")

    def refuse_unknown(self, known: Mapping[str, Sequence[str]]) -> None:
        """`known` lists the keys of every table, the top level under the empty name."""
        for key in self.values:
            if key not in known[self.name]:
                self.refuse_misplaced(key, known)
                near = difflib.get_close_matches(key[:80].lower(), known[self.name], n=1)
                guess = f" Did you mean {near[0]!r}?" if near else ""
                keys = ", ".join(known[self.name])
                raise self.error(key, f"is not a known key.{guess} The keys here are: {keys}.")

    def refuse_misplaced(self, key: str, known: Mapping[str, Sequence[str]]) -> None:
        homes = [
            f"under [{name}]" if name else "at the top of the file, above the first [table]"
            for name, keys in known.items()
            if key in keys
        ]
        if homes:
            raise self.error(key, f"is in the wrong place: it belongs {' or '.join(homes)}.")

    def take(self, key: str, default: Any, expected: str, fits: Callable[[Any], object]) -> Any:
        if key not in self.values:
            if default is ...:
                raise self.error(key, f"is missing: it must be {expected}.")
            return default
        value = self.values[key]
        if not fits(value):
            quoted = isinstance(value, str) and re.fullmatch(r"-?[\d.]+|true|false", value)
            hint = " Leave out the quotes." if quoted and "quotes" not in expected else ""
            raise self.error(key, f"must be {expected}, got {_show(value)}.{hint}")
        return value

    def table(self, key: str, default: Any) -> "Section":
        values = self.take(key, default, f"a table, [{key}]", lambda v: isinstance(v, dict))
        return Section(self.path, key, values)

    def flag(self, key: str) -> bool:
        return self.take(key, False, "true or false", lambda v: isinstance(v, bool))

    def integer(self, key: str, default: Any, low: int, high: int) -> Any:
        expected = f"a whole number from {low} to {high}"
        return self.take(key, default, expected, lambda v: type(v) is int and low <= v <= high)

    def seconds(self, key: str, default: float) -> float:
        expected = "a number of seconds above 0, at most 86400"
        return float(
            self.take(key, default, expected, lambda v: type(v) in (int, float) and 0 < v <= 86400)
        )

    def choice(self, key: str, default: Any, *choices: str) -> Any:
        """One of `choices`, in either case."""
        spelling = {choice.lower(): choice for choice in choices}
        expected = " or ".join(map(repr, choices))
        value = self.take(
            key, default, expected, lambda v: isinstance(v, str) and v.lower() in spelling
        )
        return value and spelling[value.lower()]

    def text(self, key: str, default: Any) -> Any:
        return self.take(
            key,
            default,
            "printable UTF-8 text in quotes, not empty",
            lambda v: isinstance(v, str) and v.strip() and not _NOT_TEXT.search(v),
        )

    def file(self, key: str) -> Path | None:
        """A path. A relative one starts at the file's folder, wherever the command is run."""
        value = self.text(key, None)
        try:
            return None if value is None else self.path.absolute().parent / Path(value).expanduser()
        except RuntimeError:
            raise self.error(key, f"names an unknown home folder: {_show(value)}.") from None
