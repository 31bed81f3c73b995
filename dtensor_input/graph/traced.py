"""The iterator as `tf.function` sees it: its type, and its reads as graph ops."""

from typing import Any

import tensorflow as tf

from .. import _tf
from ..core import tree

dtensor = tf.experimental.dtensor
_MOST_READS = 1000
CANNOT_RETURN = (
    "A DTensorDataset's iterator cannot be returned from a tf.function; "
    "keep using the one that was passed in."
)
MISFIT = (
    "This function was traced for an iterator of {expected}, but got one of {given}. "
    "Trace it again with this iterator, or correct its input_signature."
)


class IteratorSpec(tf.TypeSpec):
    """Equal for all iterators of equal batches, so that a new epoch causes no retrace."""

    def __init__(self, element_spec: Any, layouts: tuple[str, ...]) -> None:
        self.element_spec = element_spec
        self.layouts = layouts

    @property
    def value_type(self) -> type:
        return TracedIterator

    def _serialize(self) -> tuple[Any, ...]:
        return (self.element_spec, self.layouts)

    @property
    def _component_specs(self) -> tuple[tf.TensorSpec]:
        return (tf.TensorSpec([], tf.resource),)

    def _to_components(self, value: Any) -> tuple[tf.Tensor]:
        return (value._iterator_resource,)

    def _from_components(self, components: Any) -> Any:
        if tf.executing_eagerly():
            handle = getattr(components[0], "_dtensor_input", None)
            if handle and (iterator := handle.owner()):
                return iterator
            raise TypeError(CANNOT_RETURN)
        return TracedIterator(self, components[0])

    def cast(self, value: Any, casting_context: Any) -> Any:
        given = getattr(value, "_type_spec", None)
        if given == self:
            return value
        # A concrete function checks nothing else, and has the sizes of its trace built in.
        if isinstance(given, IteratorSpec) and not fits(given.element_spec, self.element_spec):
            raise TypeError(MISFIT.format(expected=self.element_spec, given=given.element_spec))
        return super().cast(value, casting_context)

    # The two below only spare each call the walks that TypeSpec's versions make.

    def to_tensors(self, value: Any) -> list[tf.Tensor]:
        return [value._iterator_resource]

    def __eq__(self, other: object) -> bool:
        return self is other or super().__eq__(other)

    def __hash__(self) -> int:
        return hash(self.layouts)


def fits(given: Any, expected: Any) -> bool:
    return tf.data.IteratorSpec(given).is_subtype_of(tf.data.IteratorSpec(expected))


class TracedIterator(tf.data.Iterator):
    def __init__(self, spec: IteratorSpec, resource: tf.Tensor) -> None:
        self._spec = spec
        self._iterator_resource = resource
        self._flat = _tf.function.graph_iterator(resource, tuple(tree.flatten(spec.element_spec)))
        self._reads = 0

    @property
    def element_spec(self) -> Any:
        return self._spec.element_spec

    @property
    def _type_spec(self) -> IteratorSpec:
        return self._spec

    def __next__(self) -> Any:
        self._reads += 1
        if self._reads > _MOST_READS:
            raise TypeError(
                f"Tracing has read the iterator {_MOST_READS} times: a Python loop over it would "
                "never end. Write `for batch in iterator`, without enumerate or zip, and leave "
                "autograph on."
            )
        return _placed(self._spec, _tf.function.graph_next(self._flat))

    def next(self) -> Any:
        return next(self)

    def get_next(self) -> Any:
        return next(self)

    def get_next_as_optional(self) -> tf.experimental.Optional:
        optional = self._flat.get_next_as_optional()
        return Optional(
            self.element_spec, optional.has_value, lambda: _placed(self._spec, optional.get_value())
        )


def _placed(spec: IteratorSpec, leaves: Any) -> Any:
    """TPUs have no queues, so their batch is read on the host and copied."""
    layouts = [dtensor.Layout.from_string(text) for text in spec.layouts]
    if layouts[0].mesh.device_type() == "TPU":
        leaves = map(dtensor.copy_to_mesh, leaves, layouts)
    return tree.unflatten(spec.element_spec, leaves)


class Optional(tf.experimental.Optional):
    """TensorFlow's own optional cannot hold DTensors eagerly, or move them to their mesh."""

    def __init__(self, element_spec: Any, has_value: Any, get_value: Any) -> None:
        self._element_spec = element_spec
        self._has_value = has_value
        self._get_value = get_value

    @property
    def element_spec(self) -> Any:
        return self._element_spec

    def has_value(self, name: str | None = None) -> tf.Tensor:
        return self._has_value()

    def get_value(self, name: str | None = None) -> Any:
        return self._get_value()

    @property
    def _type_spec(self) -> tf.TypeSpec:
        raise TypeError("Pass has_value() and get_value() on, rather than this optional itself.")


_tf.function.teach_autograph(TracedIterator)
