"""Draw which client and device would hold which slice, without starting anything."""

import argparse

from ..config.job import JobConfig, load_config
from ..sharding import drawing
from ..sharding.grid import Grid, nearest_multiples
from ..sharding.rows import PLENTY, row_groups, too_few_files
from .output import CommandError, say

FORM = "NAME:DTYPE:SHAPE[:LAYOUT]"
EXAMPLE = "image:float32:64,224,224,3:batch,model"
_MOST_ROWS = 1 << 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the job's TOML file")
    parser.add_argument("--clients", type=int, metavar="N", help="how many a scheduler would start")
    parser.add_argument(
        "--leaf",
        action="append",
        metavar=FORM,
        help=f"a leaf of the global batch, as in {EXAMPLE}; may be repeated. In SHAPE, ? is an "
        "unknown size. In LAYOUT, - is unsharded, as are dimensions left out at the end; "
        "by default the mesh's dimension 'batch', or else its first, shards the rows",
    )
    parser.add_argument(
        "--files", type=int, metavar="N", help="how many record files a tf.data pipeline would read"
    )


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config)
    files = args.files
    if bool(config.clients.scheduler) == (args.clients is None):
        raise CommandError("--clients N is needed for a file with a scheduler, and only there.", 2)
    if config.counts_accelerators:
        say("assuming one device for each client; clients.devices says otherwise")
    clients = config.num_clients or args.clients
    grid = Grid.in_blocks(mesh := config.mesh_for(clients), clients)
    rows_dim = "batch" if "batch" in grid.names else grid.names[0]
    texts = args.leaf or [f"rows:int64:{mesh[rows_dim]}"]
    leaves = []
    for text in texts:
        try:
            leaves.append(_parse(text, grid, rows_dim))
        except ValueError as error:
            raise CommandError(f"--leaf {text}: {error}", 2) from None
    if len({leaf.shape[0] for leaf in leaves}) > 1:
        sizes = ", ".join(f"{leaf.name} has {leaf.shape[0]}" for leaf in leaves)
        raise CommandError(f"all leaves need the same number of rows, but {sizes}.", 2)
    if files is not None and files < 1:
        raise CommandError(f"--files must be at least 1, got {files}.", 2)
    groups = len(row_groups(grid, [leaf.spec[0] for leaf in leaves], leaves[0].shape[0] or 0))
    drawing.show(grid, leaves, _source(config, groups, files))
    return 0


def _parse(text: str, grid: Grid, rows_dim: str) -> drawing.Leaf:
    fields = text.split(":")
    if len(fields) not in (3, 4):
        raise ValueError(f"expected {FORM}, as in {EXAMPLE}.")
    name, dtype, sizes, layout = (*fields, rows_dim)[:4]
    words = [word.strip() for word in sizes.replace("x", ",").split(",")]
    if not all(word == "?" or word.isdecimal() for word in words):
        raise ValueError(f"the shape must be sizes or ? between commas, got {sizes!r}.")
    shape = tuple(None if word == "?" else int(word) for word in words)
    if not 0 < (shape[0] or 0) <= _MOST_ROWS:
        raise ValueError(f"the first size is the global batch size, from 1 to {_MOST_ROWS}.")
    dims = [
        None if (dim := word.strip()) in ("-", "", "unsharded") else dim
        for word in layout.split(",")
    ]
    if len(dims) > len(shape):
        raise ValueError(f"the layout has {len(dims)} dimensions, but the shape has {len(shape)}.")
    for dim in filter(None, dims):
        if dim not in grid.names or dims.count(dim) > 1:
            raise ValueError(
                f"a layout may name each of {', '.join(grid.names)} once; got {dim!r}."
            )
    spec = (*dims, *[None] * (len(shape) - len(dims)))
    for size, shards, over in zip(shape, grid.shard_counts(spec), spec, strict=True):
        if size is not None and size % shards:
            raise ValueError(
                f"the size {size} does not divide over the {shards} shards of mesh dimension "
                f"{over!r}; use {nearest_multiples(size, shards)}."
            )
    drawing.item_bytes(dtype)
    return drawing.Leaf(name, dtype, shape, spec)


def _source(config: JobConfig, groups: int, files: int | None) -> str:
    if config.service and config.service.sharding == "dynamic":
        policy = "dynamic: the dispatcher hands out the source's pieces"
    elif groups == 1:
        policy = "none: there is one row group, whose first client reads"
    elif files is None:
        policy = (
            f"AUTO: FILE for a multiple of {groups} files or {PLENTY * groups} and more, else DATA"
        )
    elif obstacle := too_few_files(files, groups, automatic=True):
        policy = f"DATA: {obstacle}"
    else:
        policy = f"FILE: {files} files, {groups} row groups"
    return f"tf.data{', through the service' if config.service else ''}; sharding policy {policy}"
