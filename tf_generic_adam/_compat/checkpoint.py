"""The private names by which `tf.train.Checkpoint` saves and restores the optimizer.

TensorFlow would assign each attribute that it finds by name. It is shown `Entry` objects instead,
which it reads one at a time, so the optimizer can look at a state before taking it.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from tf_generic_adam._types import Tensor, Variable

# All our entries begin with this name.
_PREFIX = "generic_adam"
# Only a stock Keras optimizer writes this one.
_STOCK_ENTRY = "_iterations"

Class = TypeVar("Class", bound=type)


class Content(Protocol):
    """The entries of a checkpoint. The first, the header, has the key ""."""

    def checkpoint_keys(self) -> list[str]: ...

    def checkpoint_value(self, key: str) -> Tensor: ...

    def restore_entry(self, key: str, value: Any) -> None: ...

    def found_other_optimizer(self) -> None: ...


@functools.cache
def _entry_class() -> type:
    # Only TensorFlow calls the hooks, so other backends never come here.
    import tensorflow as tf

    class Entry(tf.train.experimental.PythonState):
        def __init__(self, content: Content, key: str) -> None:
            self.content, self.key = content, key

        def serialize(self) -> Tensor:
            return self.content.checkpoint_value(self.key)

        def deserialize(self, value: Any) -> None:
            self.content.restore_entry(self.key, value)

        def _serialize_to_tensors(self) -> dict[str, Tensor]:
            # The base class takes only strings, which would copy the whole state.
            return {"py_state": tf.convert_to_tensor(self.serialize())}

    return Entry


class Entries:
    """One object for each name, since a restore's status tells them by identity."""

    def __init__(self, content: Content) -> None:
        self.content = content
        self._known: dict[str, object] = {}

    def named(self, name: str) -> object | None:
        prefix, _, key = name.partition(".")
        if name == _STOCK_ENTRY:
            self.content.found_other_optimizer()
        if prefix == _PREFIX and name not in self._known:
            self._known[name] = _entry_class()(self.content, key)
        return self._known.get(name)

    def all(self) -> dict[str, object]:
        names = [f"{_PREFIX}.{key}".rstrip(".") for key in self.content.checkpoint_keys()]
        return {name: self.named(name) for name in names}


def checkpointed_through(entries_of: Callable[[Any], Entries]) -> Callable[[Class], Class]:
    """A class decorator that gives an optimizer TensorFlow's two hooks."""

    def children(self: Any, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Variable]:
        if save_type == "checkpoint":
            return entries_of(self).all()
        return {str(i): variable for i, variable in enumerate(self.variables)}

    def child(self: Any, name: str, cached_dependencies: Any = None) -> object | None:
        return entries_of(self).named(name)

    def decorate(cls: Any) -> Any:
        cls._trackable_children, cls._lookup_dependency = children, child
        cls._self_setattr_tracking = False
        return cls

    return decorate
