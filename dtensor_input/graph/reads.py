"""Finds how a traced function reads an iterator that it is given."""

import functools
from typing import Any, NamedTuple

from .. import _tf

_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
REQUIRED = {"IteratorGetNext": True, "IteratorGetNextAsOptional": False}
OPTIONAL = -1
_NOT_A_VALUE = (
    "This tf.function uses a DTensorDataset's iterator as a value, in {node.op} {node.name!r}. "
    "DTensor must see which iterator each read takes from. Read the one that was passed in or "
    "captured, and choose among batches, not iterators: `next(a) if p else next(b)`."
)


class Read(NamedTuple):
    argument: int
    required: bool  # `next`, which fails past the end


@functools.lru_cache(maxsize=4096)
def find_reads(function: str | bytes, arguments: tuple[int, ...]) -> tuple[Read, ...] | None:
    """The reads of these inputs as they were written, or None if only running can tell."""
    definition = _tf.function.function_def(function)
    names = {definition.signature.input_arg[argument].name: argument for argument in arguments}
    reads: list[Read] = []
    for node in definition.node_def:
        given = {index: names[name] for index, name in enumerate(node.input) if name in names}
        if not given:
            continue
        if node.op in REQUIRED:
            reads.append(Read(given[0], REQUIRED[node.op]))
            continue
        inner = find_reads(node.attr["f"].func.name, tuple(given)) if node.op in _CALLS else None
        if inner is None:
            return None
        reads += [Read(given[read.argument], read.required) for read in inner]
    # Of a mixture, it is not known which comes past the end.
    return None if len({read.required for read in reads}) > 1 else tuple(reads)


@functools.lru_cache(maxsize=4096)
def passed_on(function: str | bytes, arguments: tuple[int, ...]) -> dict[int, int]:
    """Which of the function's results is which of these iterators, or an `OPTIONAL` read from one.

    DTensor finds a batch's layouts only where a read takes an input of its function directly, and
    crashes otherwise. So this raises if what an op has passed on is used again.
    """
    definition = _tf.function.function_def(function)
    signature = definition.signature
    names = {signature.input_arg[argument].name: argument for argument in arguments}
    makers: dict[str, Any] = {}
    for node in definition.node_def:
        given = {index: names[name] for index, name in enumerate(node.input) if name in names}
        if not given:
            continue
        if node.op != "Identity" and (used := makers.keys() & node.input):
            raise TypeError(_NOT_A_VALUE.format(node=makers[min(used)]))
        if node.op == "IteratorGetNextAsOptional":
            names[f"{node.name}:optional:0"] = OPTIONAL
        for output, index in _through(node, tuple(given)).items():
            name = f"{node.name}:output:{output}"
            names[name], makers[name] = given.get(index, OPTIONAL), node
    results = enumerate(definition.ret[output.name] for output in signature.output_arg)
    return {index: names[name] for index, name in results if name in names}


def _through(node: Any, inputs: tuple[int, ...]) -> dict[int, int]:
    """Which of a node's outputs is which of these inputs."""
    same = dict(zip(inputs, inputs, strict=True))
    if node.op in (*REQUIRED, "OptionalHasValue", "OptionalGetValue"):
        return {}
    if node.op in ("Identity", "IdentityN"):
        return same
    if node.op in _CALLS:
        return passed_on(node.attr["f"].func.name, inputs)
    if node.op.endswith("While"):
        passed_on(node.attr["cond"].func.name, inputs)
        if passed_on(node.attr["body"].func.name, inputs) == same:
            return same
    elif node.op.endswith(("If", "Case")):
        after_the_choice = tuple(index - 1 for index in inputs)
        if not any(passed_on(name, after_the_choice) for name in _called(node)):
            return {}
    raise TypeError(_NOT_A_VALUE.format(node=node))


def _called(node: Any) -> list[str]:
    return [f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func) if f.name]


@functools.lru_cache(maxsize=4096)
def check_branches_come_last(function: str | bytes) -> tuple[bool, bool]:
    """Raises if a read may follow one in a branch. Else: whether it reads, and does so in one."""
    reads = branched = False
    for node in _tf.function.function_def(function).node_def:
        inner = [check_branches_come_last(name) for name in _called(node)]
        here = node.op in REQUIRED or any(found for found, _ in inner)
        in_branch = (here and node.op.endswith("If")) or any(found for _, found in inner)
        if (here and branched) or (in_branch and node.op.endswith("While")):
            raise TypeError(
                "On a GPU mesh, a read in a branch must be the last of its tf.function, and not in "
                "a loop: DTensor would let the devices take their batches in different orders. "
                "Read before the branch, or make the choice in Python."
            )
        reads, branched = reads or here, branched or in_branch
    return reads, branched
