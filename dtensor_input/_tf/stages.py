"""A tf.data pipeline as a tree of stages."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops

from .data import tiny_shuffle, to_graph


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """One transformation of a tf.data pipeline."""

    kind: str  # "Shuffle", "TensorSlice", "ParallelMap"...
    dataset: tf.data.Dataset
    inputs: tuple["Stage", ...]

    def walk(self) -> Iterator["Stage"]:
        """This stage and all before it, a stage that is used twice once for each use."""
        yield self
        for stage in self.inputs:
            yield from stage.walk()

    @property
    def seeds(self) -> tuple[int, int]:
        """A random stage's seeds, both 0 if it was given none."""
        return int(self.dataset._seed), int(self.dataset._seed2)

    @property
    def reseeds(self) -> bool:
        """Whether this is a random stage that draws new seeds for each pass."""
        if self.kind == "Random":
            return bool(self.dataset._rerandomize)
        return self.kind.endswith("Shuffle") and self.dataset._reshuffle_each_iteration is not False

    @property
    def count(self) -> int:
        return int(self.dataset._count)

    @property
    def path(self) -> bytes:
        return self.dataset._filename.numpy()

    @property
    def drops_remainder(self) -> bool:
        if self.kind == "GroupByWindow":
            return self._may_set(("BatchDatasetV2", "PaddedBatchDatasetV2"), -1)
        return bool(getattr(self.dataset, "_drop_remainder", False))

    @property
    def skips_csv_header(self) -> bool:
        if self.kind == "Csv":
            return bool(self.dataset._header)
        return self._may_set(("CSVDataset", "CSVDatasetV2"), 3)

    def _may_set(self, ops: tuple[str, ...], flag: int) -> bool:
        """Whether the stage's functions give one of `ops` anything but False as input `flag`."""
        for nodes in self._bodies():
            by_name = {node.name: node for node in nodes}
            for node in (node for node in nodes if node.op in ops):
                inputs = [name.split(":")[0] for name in node.input if not name.startswith("^")]
                given = by_name.get(inputs[flag])
                if not given or given.op != "Const" or tf.make_ndarray(given.attr["value"].tensor):
                    return True
        return False

    @property
    def variants(self) -> list[tf.Tensor]:
        """Datasets, as a rule, that are this stage's elements or that its functions capture."""
        held = [t for each in self.dataset._functions() for t in each.function.captured_inputs]
        held += self.tensors if self.kind in ("Tensor", "TensorSlice") else []
        return [v for t in held if t.dtype == tf.variant for v in tf.unstack(tf.reshape(t, [-1]))]

    @functools.cached_property
    def hidden_shuffles(self) -> list["Stage"]:
        """Stand-ins for the reshuffles in `variants`."""
        found = []
        for variant in self.variants:
            try:
                graph = to_graph(dataset_ops._VariantDataset(variant, tf.TensorSpec([])))
            except tf.errors.OpError:
                continue  # Not a dataset.
            constants = {node.name: node.attr["value"].tensor for node in graph.node}
            for node in graph.node:
                if node.op == "ShuffleDatasetV3" and node.attr["reshuffle_each_iteration"].b:
                    handle = constants[node.input[4]].SerializeToString()
                    found.append(
                        stages(tiny_shuffle(1, 1, True, tf.io.parse_tensor(handle, tf.resource)))
                    )
        return found

    @property
    def tensors(self) -> list[tf.Tensor]:
        return self.dataset._tensors

    @property
    def graphs(self) -> list[tf.Graph]:
        return [wrapper.function.graph for wrapper in self.dataset._functions()]

    @property
    def nodes(self) -> Iterator[Any]:
        """The NodeDefs of the stage's functions."""
        return itertools.chain.from_iterable(self._bodies())

    def _bodies(self) -> Iterator[Sequence[Any]]:
        for graph in map(tf.Graph.as_graph_def, self.graphs):
            yield graph.node
            for function in graph.library.function:
                yield function.node_def


def stages(dataset: tf.data.Dataset) -> Stage:
    # File readers and v1 datasets stand in for the pipeline that does their work.
    while isinstance(inner := getattr(dataset, "_impl", None), dataset_ops.DatasetV2) or isinstance(
        inner := getattr(dataset, "_dataset", None), dataset_ops.DatasetV2
    ):
        dataset = inner
    kind = type(dataset).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")
    return Stage(kind, dataset, tuple(map(stages, dataset._inputs())))
