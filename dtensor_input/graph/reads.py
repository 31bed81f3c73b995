"""Finds how a traced function reads an iterator that it is given."""

import collections
import functools
from collections.abc import Hashable
from typing import NamedTuple

import tensorflow as tf

from .. import _tf

_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_REQUIRED = {"IteratorGetNext": True, "IteratorGetNextAsOptional": False}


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
        if node.op in _REQUIRED:
            reads.append(Read(given[0], _REQUIRED[node.op]))
            continue
        inner = find_reads(node.attr["f"].func.name, tuple(given)) if node.op in _CALLS else None
        if inner is None:
            return None
        reads += [Read(given[read.argument], read.required) for read in inner]
    # Of a mixture, it is not known which comes past the end.
    return None if len({read.required for read in reads}) > 1 else tuple(reads)


@functools.lru_cache(maxsize=4096)
def returns(function: bytes, argument: int) -> bool:
    """Whether the function has this input among its results."""
    definition = _tf.function.function_def(function)
    same = {definition.signature.input_arg[argument].name}
    for node in definition.node_def:
        if node.op == "Identity" and node.input[0] in same:
            same.add(f"{node.name}:output:0")
    return not same.isdisjoint(definition.ret.values())


@functools.lru_cache(maxsize=4096)
def in_order(function: bytes) -> bytes | None:
    """A twin whose branches finish their reads before what follows; None if it reads nothing.

    DTensor's branches lose their control outputs. Once one is inlined, nothing waits for its read,
    and each device may take its batches in another order.
    """
    twin = _tf.function.function_def(function)
    reads = False
    for node in twin.node_def:
        reads |= node.op in _REQUIRED
        for called in [attr.func for attr in node.attr.values() if attr.func.name]:
            if inner := in_order(called.name.encode()):
                reads, called.name = True, inner.decode()
                if node.op == "If":
                    node.attr.pop("_lower_using_switch_merge", None)
    return _tf.function.add_twin(twin, "_in_order") if reads else None


_copies: dict[bytes, dict[Hashable, bytes]] = collections.defaultdict(dict)


def copy_for(function: bytes, layouts: Hashable) -> bytes:
    """The function under a name that is launched with these element layouts alone.

    DTensor compiles a function for the layouts of the first ports it gets, and then takes any
    others for the same. A `tf.data.IteratorSpec` signature lets one trace meet several.
    """
    copies = _copies[function]
    if layouts not in copies:
        copies[layouts] = fresh_copy(function, f"_layouts_{len(copies)}") if copies else function
    return copies[layouts]


def fresh_copy(function: bytes, suffix: str) -> bytes:
    return _tf.function.add_twin(_tf.function.function_def(function), suffix)


@functools.lru_cache(maxsize=4096)
def with_batch_as_input(function: bytes, argument: int) -> tuple[bytes, list[tf.TensorSpec]] | None:
    """A twin of a function whose one read is a plain `next`, to be given the batch itself.

    The first leaf takes the iterator's place, and the others follow all inputs. Returned with
    the leaves that the read expects.
    """
    twin = _tf.function.function_def(function)
    signature = twin.signature
    name = signature.input_arg[argument].name
    readers = [node for node in twin.node_def if name in node.input]
    if [node.op for node in readers] != ["IteratorGetNext"] or name in twin.ret.values():
        return None
    (read,) = readers
    first, *others = dtypes = list(read.attr["output_types"].list.type)
    shapes = map(tf.TensorShape, read.attr["output_shapes"].list.shape)
    expected = list(map(tf.TensorSpec, shapes, dtypes))
    names = [name, *(f"{name}_leaf_{index}" for index in range(len(others)))]
    signature.input_arg[argument].Clear()
    signature.input_arg[argument].name, signature.input_arg[argument].type = name, first
    for leaf, dtype in zip(names[1:], others, strict=True):
        signature.input_arg.add(name=leaf, type=dtype)
    twin.arg_attr.pop(argument, None)
    twin.resource_arg_unique_id.pop(argument, None)
    twin.attr.pop("_input_shapes", None)

    read.op, read.input[:] = "IdentityN", [*names, *read.input[1:]]
    read.attr.clear()
    read.ClearField("experimental_type")
    read.attr["T"].list.type.extend(dtypes)
    old, new = f"{read.name}:components:", f"{read.name}:output:"

    def renamed(tensor: str) -> str:
        return new + tensor.removeprefix(old) if tensor.startswith(old) else tensor

    for node in twin.node_def:
        node.input[:] = [renamed(tensor) for tensor in node.input]
    twin.ret.update({key: renamed(tensor) for key, tensor in twin.ret.items()})
    return _tf.function.add_twin(twin, "_given_batch"), expected
