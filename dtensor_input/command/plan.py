"""Draws which client and device would hold which slice, without starting anything."""

import argparse

from ..config.job import JobConfig

FORM = "NAME:DTYPE:SHAPE[:LAYOUT]"
EXAMPLE = "image:float32:64,224,224,3:batch,model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(config: JobConfig, args: argparse.Namespace) -> int:
    # NumPy starts threads as it loads, after which `launch` could not isolate a job.
    from .planning import draw

    draw(config, args.leaf, args.files)
    return 0
