"""Gives a `tf.function` that reads an iterator its batches, as it is launched.

To the function, an iterator is a *ticket*: a resource tensor that refers to nothing. At each
launch, the ticket is exchanged for a port, or for the batch itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .. import _tf
from ..mesh.plan import Plan
from ..pipeline.run import Pipeline
from . import on_request, recompile
from .ports import Port, PortPool, pool_for
from .reads import Read, copy_for, find_reads, in_order, returns, with_batch_as_input
from .traced import CANNOT_RETURN, MISFIT, fits


class Feeder:
    """An iterator's link to the functions that read it, which outlasts a load of state."""

    def __init__(self, plan: Plan, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.owner: Callable[[], Any] = lambda: None
        self.pool = functools.cache(functools.partial(pool_for, plan))
        self.twin = functools.cache(functools.partial(_twin, plan.specs))
        self._packers = [_tf.dtensor.packer(layout) for layout in plan.layouts]

    def pack(self, slices: Any) -> list[tf.Tensor]:
        return [pack(tensors) for pack, tensors in zip(self._packers, slices, strict=True)]


def _twin(specs: Sequence[tf.TensorSpec], function: bytes, argument: int) -> bytes | None:
    if not all(spec.shape.is_fully_defined() for spec in specs):
        return None
    if (found := with_batch_as_input(function, argument)) is None:
        return None
    twin, expected = found
    # TensorFlow leaves it to the read to check a `tf.data.IteratorSpec`, and the twin has none.
    if not fits(tuple(specs), tuple(expected)):
        raise TypeError(MISFIT.format(expected=expected, given=list(specs)))
    return twin


def ticket_for(feeder: Feeder) -> tf.Tensor:
    _intercept_calls()
    ticket = _tf.function.new_resource()
    ticket._dtensor_input = feeder
    return ticket


@functools.cache
def _intercept_calls() -> None:
    _tf.function.intercept_calls(_launch)


def _launch(launch: Callable[..., Any], name: bytes, inputs: Sequence[Any], outputs: int) -> Any:
    tickets = [index for index, tensor in enumerate(inputs) if hasattr(tensor, "_dtensor_input")]
    if not tickets:
        return launch(name, inputs, outputs)
    inputs = list(inputs)
    if len(tickets) == 1:
        (index,) = tickets
        feeder = inputs[index]._dtensor_input
        # The usual step needs no port, which on small batches costs more than the batch.
        if twin := feeder.twin(name, index):
            (slices,) = _take({feeder.pipeline: (Read(index, required=True),)})[feeder.pipeline]
            inputs[index], *others = feeder.pack(slices)
            return recompile.launching(launch, twin, [*inputs, *others], outputs)
    return _launch_with_ports(launch, name, inputs, outputs, tickets)


def _launch_with_ports(
    launch: Callable[..., Any], name: bytes, inputs: list[Any], outputs: int, tickets: list[int]
) -> Any:
    if any(returns(name, index) for index in tickets):
        raise TypeError(CANNOT_RETURN)
    # An iterator may come in more than once: passed twice, or passed and captured.
    places: dict[Feeder, tuple[int, ...]] = {}
    for index in tickets:
        feeder = inputs[index]._dtensor_input
        places[feeder] = (*places.get(feeder, ()), index)
    reads = {feeder: _reads(name, indices) for feeder, indices in places.items()}
    leases: dict[int, tuple[PortPool, Port]] = {}
    asking = []
    try:
        for feeder, indices in places.items():
            for index in indices:
                asks = reads[feeder] is None and find_reads(name, (index,)) is None
                pool = feeder.pool(asks)
                port = pool.take()
                leases[index], inputs[index] = (pool, port), port.resource
                asking += [(feeder.pipeline, port)] if asks else []
        wanted = {feeder.pipeline: known for feeder, known in reads.items() if known}
        for pipeline, batches in _take(wanted).items():
            for read, slices in zip(wanted[pipeline], batches, strict=True):
                leases[read.argument][1].put(slices)
    except BaseException:
        for pool, port in leases.values():
            if not port.drained:
                port.reset()
            pool.give_back(port)
        raise
    try:
        if asking:
            name = in_order(name) or name
        name = copy_for(name, tuple(leases[index][0] for index in tickets))
        call = functools.partial(recompile.launching, launch, name, inputs, outputs)
        return on_request.run(call, asking) if asking else call()
    finally:
        for pool, port in leases.values():
            pool.give_back(port)


def _reads(function: bytes, indices: tuple[int, ...]) -> tuple[Read, ...] | None:
    reads = find_reads(function, indices)
    if reads is None and sum(find_reads(function, (index,)) != () for index in indices) > 1:
        raise TypeError(
            "This tf.function gets one iterator under two names (passed twice, or passed and "
            "captured) and reads it in a loop, in a branch, or by both next and "
            "get_next_as_optional, so the reads have no order. Use one name for all of them."
        )
    return reads


def _take(wanted: dict[Pipeline, tuple[Read, ...]]) -> dict[Pipeline, list[Any]]:
    """The batches for all reads. If one is bound to fail, none is taken and nothing launched.

    A failing call would cancel the steps before it, too.
    """
    try:
        for pipeline, reads in wanted.items():
            if reads[0].required and pipeline.ends_within(len(reads)):
                raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        return {pipeline: [pipeline.take() for _ in reads] for pipeline, reads in wanted.items()}
    except Exception as error:
        fault = on_request.as_op_error(error)
        raise fault from fault.__cause__
