"""Questions about what a tf.data pipeline is made of."""

import zlib
from typing import Any

import tensorflow as tf

from ... import _tf
from ...core.types import INFINITE

# Strings longer than this are data, not the names of files.
_LONGEST_NAME = 4096


def random_stages(root: _tf.stages.Stage) -> list[_tf.stages.Stage]:
    return [stage for stage in root.walk() if stage.kind in ("Shuffle", "GlobalShuffle", "Random")]


def unseeded(root: _tf.stages.Stage) -> list[_tf.stages.Stage]:
    return [stage for stage in random_stages(root) if stage.seeds == (0, 0)]


def uses(root: _tf.stages.Stage, *ops: str) -> bool:
    """Whether one of the pipeline's functions runs one of `ops`."""
    return any(node.op in ops for stage in root.walk() for node in stage.nodes)


def can_be_saved(root: _tf.stages.Stage) -> bool:
    # TensorFlow restores the reader of a CSV file with a header one buffer too far on.
    skips = any(stage.skips_csv_header for stage in root.walk())
    return not skips and not uses(root, "GeneratorDataset")


def may_run_python(root: _tf.stages.Stage) -> bool:
    hidden = any(stage.variants for stage in root.walk())
    return hidden or uses(root, "PyFunc", "PyFuncStateless", "EagerPyFunc")


def python_passes(stage: _tf.stages.Stage) -> Any:
    """If this stage begins the passes of a shuffled `to_tf_dataset`, what counts them."""
    found = (getattr(graph, "dtensor_input_passes", None) for graph in stage.graphs)
    return next((passes for passes in found if passes and passes.reorders), None)


def chooses_among_finite(root: _tf.stages.Stage) -> bool:
    return any(
        stage.kind == "DirectedInterleave"
        and all(int(choice.dataset.cardinality()) != INFINITE for choice in stage.inputs[1:])
        for stage in root.walk()
    )


def cache_files(root: _tf.stages.Stage) -> list[bytes]:
    return [stage.path for stage in root.walk() if stage.kind == "Cache" and stage.path]


def complete(cache_paths: list[bytes]) -> list[bool]:
    return [tf.io.gfile.exists(path + b".index") for path in cache_paths]


def names_digest(root: _tf.stages.Stage) -> str | None:
    """Tells apart pipelines that start from other lists of files, whose lengths are not known."""
    names: list[bytes] = []
    for stage in root.walk():
        for tensor in stage.tensors if stage.kind == "TensorSlice" else ():
            listed = tensor.dtype == tf.string and tensor.ndim == 1 and len(tensor)
            if listed and len(tensor[0].numpy()) <= _LONGEST_NAME:
                names += tensor.numpy().tolist()
    return f"{len(names)} with checksum {digest(sorted(names))}" if names else None


def digest(names: list[bytes]) -> str:
    return f"{zlib.crc32(bytes(1).join(names)):08x}"
