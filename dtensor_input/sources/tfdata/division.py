"""Divides a tf.data pipeline among row groups, as its auto-shard policy says."""

import contextlib
import dataclasses
from collections.abc import Iterator

import tensorflow as tf
from absl import logging

from ... import _tf
from ...core.types import Json
from ...sharding.assignment import Assignment
from ...sharding.rows import too_few_files
from . import rewrite, traits

Policy = tf.data.experimental.AutoShardPolicy
_READERS = {"TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset", "CSVDataset"}
# Per row group, these would give other rows than they do over the whole dataset.
_SEE_ALL_ROWS = {"Take", "Skip", "Shard", "TakeWhile", "Scan", "Unique", "Snapshot", "Window"}
# These give the same rows from the parts of a file list as from the whole.
_SEE_OWN_ROWS = {
    *("TensorSlice", "FlatMap", "Interleave", "ParallelInterleave", "Map", "ParallelMap", "Filter"),
    *("Batch", "ParallelBatch", "PaddedBatch", "Unbatch", "GroupByWindow", "IgnoreErrors"),
    *("Shuffle", "Repeat", "Cache", "Prefetch", "Options", "Restructured"),
}


@dataclasses.dataclass(frozen=True)
class Division:
    dataset: tf.data.Dataset  # what this client reads
    policy: str  # "FILE", "DATA", "OFF", or what stands in their place
    reason: str
    settings: dict[str, Json] = dataclasses.field(default_factory=dict)
    stand_ins: dict[int, _tf.stages.Stage] = dataclasses.field(default_factory=dict)
    cache_suffix: bytes = b""  # added to the names of the pipeline's cache files
    common: tf.data.Dataset | None = None  # `dataset` before they were renamed


def divide(
    dataset: tf.data.Dataset, root: _tf.stages.Stage, assignment: Assignment, dynamic: bool
) -> Division:
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if assignment.num_clients == 1 and not dynamic:
        return Division(dataset, "none", "one client reads every row")
    if policy == Policy.OFF and not dynamic:
        return Division(dataset, "OFF", "each client's dataset is its own part")
    if policy == Policy.HINT:
        raise ValueError(
            "The auto-shard policy HINT is not supported; use AUTO, FILE, DATA or OFF."
        )
    files, obstacle = _file_list(root)
    settings: dict[str, Json] = {
        "files": files and f"{len(files)} from {files[0]!r} on, checksum {traits.digest(files)}",
        "pipeline": " < ".join(_names(root)),
        "length": int(dataset.cardinality()),
    }
    groups = assignment.num_groups
    if dynamic:
        _check_workers_can_share(root)
        if policy == Policy.OFF and groups > 1:
            raise ValueError(
                "The policy OFF says that the dataset is already divided, and sharding='dynamic' "
                "would divide it again. Pass the whole dataset, or use sharding='static'."
            )
        # The first client's graph serves all, and names its Python functions by these tokens.
        settings["Python functions"] = [
            sorted(name.decode() for node in stage.nodes if (name := node.local_name))
            for stage in root.walk()
        ]
        return Division(
            dataset, "dynamic", "the dispatcher hands out the source's pieces", settings
        )
    if groups == 1:
        return Division(
            dataset, "none", "there is one row group, whose first client reads", settings
        )
    reason, suffix = "it was asked for", b".%d-of-%d" % (assignment.group, groups)
    if policy != Policy.DATA:
        obstacle = obstacle or too_few_files(len(files), groups, policy == Policy.AUTO)
        loses_rows = assignment.keeps_partial and traits.drops_remainder(root)
        if not obstacle and policy == Policy.AUTO and loses_rows:
            obstacle = "each row group's batching would drop a remainder of its own"
        if not obstacle:
            try:
                part = _by_file(dataset, root, files, assignment, suffix)
                reason = f"{len(files)} files, {groups} row groups"
                return _logged(Division(part, "FILE", reason, settings, cache_suffix=suffix))
            except rewrite.CannotRewrite as error:
                obstacle = str(error)
        if policy == Policy.FILE:
            raise ValueError(
                f"The auto-shard policy FILE cannot divide this dataset: {obstacle}. Use DATA, or "
                "divide it yourself with OFF or a function of InputContext."
            )
        reason = obstacle
    # A client that takes a shard of its own would lose the rows that the others keep of theirs.
    settings["the order of the rows"] = [
        f"shard({part.constant('num_shards')}, {part.constant('index')})"
        for part in root.everything()
        if part.kind == "Shard"
    ]
    division = Division(dataset, "DATA", reason, settings)
    division = seeded(division, root, assignment.shared_seed, required=True)
    if not all(traits.complete(traits.cache_files(root))):
        # Clients that share a file system cannot all write one cache.
        with contextlib.suppress(rewrite.CannotRewrite):
            own = rewrite.own_caches(division.dataset, suffix, in_memory=False)
            division = dataclasses.replace(
                division, dataset=own, cache_suffix=suffix, common=division.dataset
            )
    return _logged(division)


def _check_workers_can_share(root: _tf.stages.Stage) -> None:
    if traits.cache_files(root):
        raise ValueError(
            "Under sharding='dynamic' every worker would read the whole of a cache file. Leave "
            "the cache out, or use sharding='static'."
        )
    for stage in root.walk():
        if stage.kind in _SEE_ALL_ROWS or stage.kind == "Zip":
            raise ValueError(
                f"Under sharding='dynamic' each worker would apply {stage.kind.lower()} to its "
                "own pieces, which gives other rows. Use sharding='static'."
            )
        if stage.kind == "AssertCardinality":
            raise ValueError(
                "Under sharding='dynamic' each worker would check assert_cardinality against "
                "its own pieces, and fail. Leave it out, or use sharding='static'."
            )
        # It hides the dispatcher from the stages before it that open their input late.
        if stage.kind == "GroupByWindow" and (
            late := {s.kind for s in stage.walk()} & {"Shuffle", "Repeat", "Concatenate"}
        ):
            raise ValueError(
                "Under sharding='dynamic' every worker would read the whole source of a "
                f"{min(late).lower()} that comes before group_by_window or bucketing. Move "
                "it after them (list_files needs shuffle=False), or use sharding='static'."
            )


def _logged(division: Division) -> Division:
    logging.info("dtensor-input: sharding policy %s, as %s.", division.policy, division.reason)
    return division


def _names(root: _tf.stages.Stage) -> Iterator[str]:
    for stage in root.walk():
        if stage.kind not in ("Options", "Prefetch"):
            yield stage.kind + (
                f"({stage.count})" if stage.kind in ("Take", "Skip", "Repeat") else ""
            )


def _file_list(root: _tf.stages.Stage) -> tuple[list[bytes], str | None]:
    """The files that the pipeline reads, and what stands in the way of dividing it by them."""
    chain = list(root.walk())
    if any(len(stage.inputs) > 1 for stage in chain):
        return [], "it joins several datasets"
    readers = [
        stage
        for stage in chain
        if stage.kind in ("FlatMap", "Interleave", "ParallelInterleave")
        and any(node.op.removesuffix("V2") in _READERS for node in stage.nodes)
    ]
    tensors = chain[-1].tensors if chain[-1].kind == "TensorSlice" else []
    if not readers or len(tensors) != 1 or tensors[0].dtype != tf.string or tensors[0].ndim != 1:
        return [], "it does not start from a list of record or text files"
    files = tensors[0].numpy().tolist()
    for stage in chain:
        if stage.kind in _SEE_ALL_ROWS:
            return files, f"it applies {stage.kind.lower()} after the file list"
    # TensorFlow takes every n-th name that reaches the reader, and undoes only shuffles first.
    for stage in list(readers[0].walk())[1:-1]:
        if stage.kind not in ("Shuffle", "Repeat", "Map", "Options", "Prefetch", "Restructured"):
            return files, f"it applies {stage.kind.lower()} to the file names"
    return files, None


def _by_file(
    dataset: tf.data.Dataset,
    root: _tf.stages.Stage,
    files: list[bytes],
    assignment: Assignment,
    suffix: bytes,
) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = Policy.FILE
    try:
        part = _tf.data.auto_shard(
            dataset.with_options(options), assignment.num_groups, assignment.group
        )
    except tf.errors.OpError:
        # TensorFlow does not look past stages as common as ignore_errors and bucketing.
        if others := sorted({stage.kind for stage in root.walk()} - _SEE_OWN_ROWS):
            kinds = ", ".join(others)
            raise rewrite.CannotRewrite(f"TensorFlow refuses a pipeline with {kinds}") from None
        part = rewrite.with_files(dataset, files, files[assignment.group :: assignment.num_groups])
    if any(stage.kind == "Cache" for stage in root.walk()):
        # The whole pipeline's caches hold all its rows.
        return rewrite.own_caches(part, suffix, in_memory=True)
    return part


def seeded(
    division: Division, root: _tf.stages.Stage, seed: int, required: bool = False
) -> Division:
    """With `seed` for the shuffles that have none. Those in functions and elements stay as is."""
    unseeded = traits.unseeded(root)
    hidden = (node for stage in root.walk() for node in stage.hidden if not node.function)
    if not unseeded or any(node.kind in traits.RANDOM for node in hidden):
        return division
    try:
        copy, stand_ins = rewrite.own_generators(division.dataset, traits.random_stages(root), seed)
    except rewrite.CannotRewrite as error:
        if not required:
            return division
        culprit = " < ".join(_names(unseeded[0]))
        raise ValueError(
            f"Under the DATA policy all clients need one order, but a shuffle ({culprit}) has no "
            f"seed, and cannot be given one because {error}. Pass it seed=..., the same on every "
            "client."
        ) from None
    return dataclasses.replace(division, dataset=copy, stand_ins=stand_ins)
