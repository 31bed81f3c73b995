"""A `tf.data.Dataset`, or a function that makes one, as a source."""

import dataclasses
import functools
import warnings
from typing import Any, TypeAlias

import tensorflow as tf

from ... import _tf
from ...config.service import TFDataServiceConfig
from ...core import tree
from ...core.errors import check_int
from ...core.types import INFINITE, UNKNOWN, Array, Json
from ...mesh.plan import Placement
from ...sharding.assignment import Assignment
from ...state.format import Saved
from ..base import Chunk, Reader, Source
from . import traits
from .batching import Batching, Gathering, batched
from .direct import DirectRoute
from .division import Division, divide
from .element import row_specs
from .service.dynamic import DynamicRoute
from .service.static import StaticRoute

Route: TypeAlias = DirectRoute | StaticRoute | DynamicRoute


class TfDataSource(Source):
    def __init__(
        self,
        dataset: Any,
        assignment: Assignment,
        placement: Placement,
        service: TFDataServiceConfig | None,
    ) -> None:
        self._assignment = assignment
        self._placement = placement
        self._service = service
        self._dynamic = service is not None and service.sharding == "dynamic"
        options, made = placement.options, not isinstance(dataset, tf.data.Dataset)
        if made:
            dataset = _call(dataset, assignment, placement.replicas, self._dynamic)
        self.element, self._given = row_specs(dataset.element_spec, options, placement.replicas)
        self._root = root = _tf.stages.stages(dataset)
        if made:
            self._division = Division(dataset, "function", "it makes each row group's part")
        else:
            self._division = divide(dataset, root, assignment, self._dynamic)
        self._dataset = dataset
        self._whole = self._division.policy == "DATA"
        length = int(dataset.cardinality())
        self._rows = _rows(length, options.already_batched, self._given)
        divided = self._rows >= 0 and assignment.num_groups > 1 and not self._whole
        self.num_rows = UNKNOWN if divided else self._rows
        # These differ between row groups, so they go in the reader's state and not the identity.
        self._facts: dict[str, Json] = {
            "length": length,
            "files": traits.names_digest(root),
            "seed": assignment.shared_seed if self._division.stand_ins else None,
        }
        self._route = route = self._make_route(self._division)
        if isinstance(route, DynamicRoute):
            self.audit = route.audit
            self.unsaveable = (
                "Under sharding='dynamic' there is no state to save or load: the dispatcher hands "
                "out the source's pieces in an order that cannot be repeated. "
                "Use sharding='static'."
            )
        elif service and any(map(traits.python_passes, root.walk())):
            self.unsaveable = (
                "Through the service, a restored to_tf_dataset with shuffle or a sampler would "
                "give other orders. Leave the service out, or use an IndexedDataset."
            )
        if service is None:
            self.reads_ahead = options.prefetch // 2
        elif traits.uses(root, "ReadVariableOp", "ResourceGather"):
            warnings.warn(
                "The pipeline reads a tf.Variable. The tf.data service gets a copy of it, and will "
                "not see later changes.",
                stacklevel=5,
            )

    def _make_route(self, division: Division) -> Route:
        assignment, options, service = self._assignment, self._placement.options, self._service
        size = assignment.global_batch_size if self._whole else len(assignment.rows)
        arguments = (self.element, options, self._given, size)
        build = functools.partial(batched, arguments)
        if service is None:
            gather = self._placement.cuts_rows and Gathering.pays(self.element, options, size)
            settings = {"prefetch": options.prefetch, "gather": gather}
            return DirectRoute(division, self._root, build, settings, options.timeout)
        if self._dynamic:
            batching = Batching(*arguments)
            return DynamicRoute(
                service, assignment, batching, self._dataset, self._root, self._rows
            )
        # The service has buffers of its own.
        batching, batches = build(division.dataset, prefetch=1, gather=False)
        return StaticRoute(service, assignment, batching, batches, self._root)

    def identity(self) -> dict[str, Json]:
        specs = zip(tree.names(self.element), tree.flatten(self.element), strict=True)
        return {
            "kind": "tf.data",
            "element": [f"{name}: {s.dtype.name}{list(s.shape)}" for name, s in specs],
            "policy": self._division.policy,
        }

    def settings(self) -> dict[str, Json]:
        service = self._service
        return {
            **self._division.settings,
            "the service": service and [service.sharding, service.workers],
            "the datasets made so far": self._dynamic and f"the key {self._assignment.shared_seed}",
        }

    def summary(self) -> str:
        route = f", through the service at {self._service.address}" if self._service else ""
        return f"tf.data{route}; sharding policy {self._division.policy}: {self._division.reason}"

    def open(self, epoch: int, saved: Saved | None = None) -> Reader:
        if saved is not None:
            self._check(saved.state)
            if self._division.stand_ins and saved.state["seed"] not in (None, self._facts["seed"]):
                return self._open_with_seed(epoch, saved)
        return self._route.open(epoch, saved, self._chunk, self._facts)

    def _open_with_seed(self, epoch: int, saved: Saved) -> Reader:
        """Shuffles that had no seed take up the one that the saving clients shared."""
        facts = {**self._facts, "seed": check_int("The state's seed", saved.state["seed"], 0)}
        assignment = dataclasses.replace(self._assignment, shared_seed=facts["seed"])
        route = self._make_route(divide(self._dataset, self._root, assignment, dynamic=False))
        try:
            reader = route.open(epoch, saved, self._chunk, facts)
            self._facts, self._route, route = facts, route, self._route
        finally:
            route.close()
        return reader

    def _check(self, state: Json) -> None:
        if state is None:
            raise ValueError(
                "The state is from a client that did not read for its row group, and this one "
                "does. Load the state of the group's first client."
            )
        for key, note in (("length", " (-1 is infinite, -2 unknown)"), ("files", "")):
            if state[key] != self._facts[key]:
                raise ValueError(
                    f"The state is from other data: a dataset with {key} {state[key]}, where this "
                    f"one has {self._facts[key]}{note}. Load it into the dataset it came from."
                )
        snapshot = state.get("snapshot") or {"passes": []}
        for count in (state["batches"], *(state.get("passes") or ()), *snapshot["passes"]):
            if type(count) is not int or not 0 <= count < 2**60:
                raise ValueError(f"The state holds {count!r:.40} where a count belongs.")

    def state_at_start(self, epoch: int) -> Json:
        passes = self._route.start_state(epoch) if isinstance(self._route, DirectRoute) else {}
        return {**self._facts, "batches": 0, "fingerprint": None, **passes}

    def close(self) -> None:
        self._route.close()

    def _chunk(self, leaves: list[Array]) -> Chunk:
        if not self._whole:
            return Chunk(len(leaves[0]), list(leaves), mark=leaves)
        rows = self._assignment.rows
        rows = rows[rows < len(leaves[0])]
        adjacent = len(rows) and rows[-1] - rows[0] == len(rows) - 1
        index = slice(rows[0], rows[-1] + 1) if adjacent else rows
        own = [leaf[index] for leaf in leaves]
        return Chunk(len(rows), list(own), f"{len(leaves[0])} rows", list(leaves), leaves)


def _call(function: Any, assignment: Assignment, replicas: int, dynamic: bool) -> tf.data.Dataset:
    if not callable(function):
        raise TypeError(
            "dataset must be a tf.data.Dataset, a function that makes one, an IndexedDataset or a "
            f"StreamDataset, got {type(function).__name__}. Wrap arrays, lists and Hugging Face "
            "datasets in IndexedDataset."
        )
    if dynamic:
        raise ValueError(
            "A dataset function divides the rows itself, and sharding='dynamic' would divide them "
            "again. Pass the whole tf.data.Dataset, or use sharding='static'."
        )
    dataset = function(
        tf.distribute.InputContext(assignment.num_groups, assignment.group, replicas)
    )
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"The dataset function must return a tf.data.Dataset, got {dataset!r}.")
    return dataset


def _rows(length: int, batched: bool, given: int | None) -> int:
    if not batched or length in (0, INFINITE):
        return length
    return length * given if length > 0 and given else UNKNOWN
