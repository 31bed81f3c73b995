"""TFRecord files. A record is its length, that length's checksum, its bytes, and theirs."""

import os
import struct
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from google_crc32c import value as crc32c

from ..cache.layout import Writer
from ..core.errors import DataError
from ..core.types import Array, Json
from .files import Content, chunk_size, read_at
from .table import FileTable, Options, Shard, write_numbers

if TYPE_CHECKING:
    from .features import Features

_HEADER = struct.Struct("<QI")
_FRAME = _HEADER.size + 4


def read_tfrecord(
    files: Any,
    features: Mapping[str, Any] | None = None,
    *,
    compression: str | None = "infer",
    cache_dir: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = 300.0,
) -> "RecordTable":
    """A table of records, whose checksums are verified as they are read.

    A row is bytes. With `features`, as `tf.io.parse_example` takes them, it is a dict of NumPy
    values, in which a feature of variable length is a 1-D array. The other arguments are those of
    `read_tokens`.
    """
    options = Options(compression, cache_dir, storage_options, timeout)
    parser = None
    if features is not None:
        from .features import Features

        parser = Features(features)
    return RecordTable(options.shards(files, _scan, "tfrecord"), options.cache, parser)


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _scan(content: Content, writer: Writer) -> dict[str, Json]:
    write_numbers(writer, [0])
    base = rows = 0
    steps: dict[bytes, int] = {}  # Lengths recur, so each header is checked only once.
    while base < content.size:
        data = read_at(content, base, chunk_size(content))
        at, last, ends = 0, len(data) - _HEADER.size, list[int]()
        while at <= last:
            step = steps.get(header := data[at : at + 12])
            if step is None:
                length, crc = _HEADER.unpack(header)
                if _masked(crc32c(header[:8])) != crc:
                    hint = " Is it a TFRecord file?" * (base + at == 0)
                    raise DataError(
                        f"Record {rows + len(ends)} of {content.name}, at byte {base + at}, is "
                        f"damaged: its length does not match its checksum.{hint}"
                    )
                step = steps[header] = length + _FRAME
            at += step
            ends.append(at)
        if not ends or base + at > content.size:
            start = base + (ends[-2] if len(ends) > 1 else 0)
            raise DataError(
                f"{content.name} is truncated: it ends at byte {content.size}, inside record "
                f"{rows + max(len(ends) - 1, 0)}, which starts at byte {start}."
            )
        write_numbers(writer, np.array(ends) + base)
        writer.advance(at)
        base, rows = base + at, rows + len(ends)
        if len(steps) > 1 << 16:
            steps.clear()
    return {"rows": rows}


class RecordTable(FileTable):
    def __init__(self, shards: list[Shard], cache: str, features: "Features | None") -> None:
        super().__init__(shards, cache)
        self._features = features
        self.all_columns = features.names if features else ()

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self._features}"

    def examples(self, indices: Array) -> list[Any]:
        if self._features is None:
            return self._records(indices)
        return self._parse(self._features.examples, indices)

    def batch(self, indices: Array, name: str = "element") -> Any:
        if self._features is None or not self._features.flat:
            return super().batch(indices, name)
        return self._parse(self._features.batch, indices)

    def _records(self, indices: Array) -> list[bytes]:
        owners, bounds = self.look_up(indices)
        framed = self.read(owners, *bounds.T)
        records = [data[12:-4] for data in framed]
        # Per record: the length's two halves, its checksum, and the record's.
        frames = np.frombuffer(b"".join([data[:12] + data[-4:] for data in framed]), "<u4")
        sums = np.fromiter(map(crc32c, [data[:8] for data in framed] + records), np.uint32)
        for place in np.flatnonzero(_masked(sums) != frames.reshape(-1, 4).T[2:].ravel()):
            place %= len(records)
            problem = f"is damaged: it does not match its checksum (byte {bounds[place, 0]})."
            raise self.damaged(indices[place], problem)
        return records

    def _parse(self, parse: Callable[[list[bytes]], Any], indices: Array) -> Any:
        records = self._records(indices)
        try:
            return parse(records)
        except DataError:
            for index, record in zip(indices.tolist(), records, strict=True):
                try:
                    parse([record])
                except DataError as error:
                    raise self.damaged(index, f"does not fit the features: {error}") from None
            raise
