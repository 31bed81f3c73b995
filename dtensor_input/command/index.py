"""Fills the cache for some files ahead of a job, and reports their rows, bytes and damage."""

import argparse
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import dtensor_input

from ..cache.entry import cache_folder
from ..cache.progress import Progress
from ..core.errors import DataError, InputError
from ..formats.listing import Finder
from ..formats.table import FileTable
from ..formats.tokens import token_files
from .output import CommandError

# Each format's own options.
FORMATS = {
    "tfrecord": [],
    "tokens": ["dtype", "eos"],
    "jsonl": ["columns"],
    "parquet": ["columns"],
    "webdataset": [],
}
_BLOCK_BYTES = 1 << 24
_SHOWN = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("format", choices=FORMATS, type=str.lower, metavar="FORMAT", help=", ".join(FORMATS))
    add("files", nargs="+", metavar="FILES", help="paths, URLs, globs or brace ranges")
    add("--dtype", help="tokens: the stored type, where the files do not record it")
    add("--eos", type=int, help="tokens: the token that ends a document")
    add("--columns", nargs="+", metavar="NAME", help="jsonl, parquet: those that the job reads")
    add("--compression", default="infer", help="gzip, zlib, zstd or none; by default by suffix")
    add("--cache-dir", metavar="FOLDER", help="by default DTENSOR_INPUT_CACHE, or the user's")
    add("--storage-options", type=json.loads, metavar="JSON", help="for fsspec's file system")
    add("--timeout", type=float, default=300.0, metavar="SECONDS", help="for a remote read")
    add("--quick", action="store_true", help="only index: do not read every row to check it")


def run(args: argparse.Namespace) -> int:
    for name in ("dtype", "eos", "columns"):
        if getattr(args, name) is not None and name not in FORMATS[args.format]:
            raise CommandError(f"--{name} is not for {args.format}.", 2)
    try:
        return _index(args)
    except (InputError, OSError, ImportError) as error:
        if isinstance(error, BrokenPipeError):
            raise
        raise CommandError(" ".join([str(error), *getattr(error, "__notes__", ())])) from None
    except (TypeError, ValueError) as error:
        raise CommandError(str(error), 2) from None


def _index(args: argparse.Namespace) -> int:
    read = functools.partial(
        getattr(dtensor_input, f"read_{args.format}"),
        compression=None if args.compression.lower() == "none" else args.compression,
        cache_dir=args.cache_dir,
        storage_options=args.storage_options,
        timeout=args.timeout,
        **{name: getattr(args, name) for name in FORMATS[args.format]},
    )
    finder = Finder(args.storage_options, args.timeout)
    files = (
        token_files(finder, args.files) if args.format == "tokens" else finder.expand(args.files)
    )
    tables: list[FileTable] = []
    bad_files = bad_rows = 0
    try:
        tables.append(read(files))
    except DataError as first:
        for file in files:
            try:
                tables.append(read(file))
            except DataError as error:
                bad_files += 1
                print(error)
        if not bad_files:  # They disagree with each other.
            raise first from None

    rows = sum(map(len, tables))
    # Unpacking has read all of a Parquet file, and a tar's members have no checksums.
    checked = args.format in ("parquet", "webdataset")
    if not (args.quick or checked):
        with Progress(f"Checking {rows:,} rows", rows) as progress:
            for problem in (p for table in tables for p in _problems(table, progress.advance)):
                bad_rows += 1
                if bad_rows <= _SHOWN:
                    print(problem)
    print(f"files: {len(files):,}\nrows: {rows:,}\nbytes: {sum(file.size for file in files):,}")
    print(f"damaged files: {bad_files:,}")
    print(f"damaged rows: {'not checked' if args.quick and not checked else f'{bad_rows:,}'}")
    print(f"cache: {cache_folder(args.cache_dir)}")
    return 1 if bad_files or bad_rows else 0


def _problems(table: FileTable, advance: Callable[[float], None]) -> Iterator[DataError]:
    def within(indices: Any) -> Iterator[DataError]:
        try:
            table.examples(indices)
        except DataError as error:
            if len(indices) == 1:
                yield error
            else:
                for half in np.array_split(indices, 2):
                    yield from within(half)

    size = sum(shard.content.size for shard in table.shards)
    step = min(max(_BLOCK_BYTES * len(table) // max(size, 1), 1), 4096)
    for start in range(0, len(table), step):
        yield from within(block := np.arange(start, min(start + step, len(table))))
        advance(len(block))
