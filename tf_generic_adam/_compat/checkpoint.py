"""The private names by which `tf.train.Checkpoint` saves and restores the optimizer.

TensorFlow would assign each of the optimizer's variables by name, before the optimizer could
decide whether it wants them. So in their place it is shown one child for the header and one for
each array. When it restores, it is given only the header's child, and sets the arrays aside as
"deferred". On receiving the header, the optimizer reads those that it wants, one at a time.

An asynchronous save first asks each child for a copy. The header's child then copies them all.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from tf_generic_adam._types import Shape, Tensor

# The name of the header's child, and what the names of the arrays' children begin with.
_HEADER, _ARRAY_PREFIX = "generic_adam", "generic_adam."
# Only a stock Keras optimizer has this child.
_STOCK_CHILD = "_iterations"

# For each object of an asynchronous checkpoint, the copy that is written in its place.
ObjectMap: TypeAlias = MutableMapping[object, object]
Class = TypeVar("Class", bound=type)


class CheckpointArrays(Mapping[str, np.ndarray]):
    """The optimizer's arrays in a checkpoint, by their keys. Each is read when it is asked for."""

    def __init__(self, positions: Mapping[str, Any]) -> None:
        """Takes TensorFlow's `CheckpointPosition` of each."""
        self._positions = positions

    def __getitem__(self, key: str) -> np.ndarray:
        return self._read(self._positions[key].object_proto.attributes[0].checkpoint_key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def all_of_shape(self, shape: Shape) -> list[Callable[[], np.ndarray]]:
        """A reader for each array of `shape` in the whole checkpoint."""
        dtypes = self._reader.get_variable_to_dtype_map()
        return [
            functools.partial(self._read, name)
            for name, found in self._reader.get_variable_to_shape_map().items()
            if tuple(found) == shape and dtypes[name].is_floating
        ]

    def _read(self, name: str) -> np.ndarray:
        return np.asarray(self._reader.get_tensor(name))

    @functools.cached_property
    def _reader(self) -> Any:
        import tensorflow as tf

        position = next(iter(self._positions.values()))
        return tf.train.load_checkpoint(position.checkpoint.save_path_string)


class Content(Protocol):
    """What an optimizer puts into a checkpoint, and how it takes it back."""

    def array_keys(self) -> list[str]: ...

    def header(self) -> bytes: ...

    def array(self, key: str) -> Tensor | np.ndarray: ...

    def restore(self, header: bytes, arrays: CheckpointArrays) -> bool: ...

    def found_other_optimizer(self) -> None: ...


@functools.cache
def _child_class() -> type:
    # Only TensorFlow calls the hooks, so other backends never come here.
    import tensorflow as tf

    class Child(tf.train.experimental.PythonState):
        """One value in a checkpoint."""

        def __init__(self, value: Callable[[], object]) -> None:
            self.value = value
            # The header's child has these.
            self.on_restore: Callable[[bytes], None] | None = None
            self.on_copy: Callable[[ObjectMap], None] | None = None

        def serialize(self) -> object:
            return self.value()

        def deserialize(self, value: bytes) -> None:
            on_restore, self.on_restore = self.on_restore, None
            if on_restore:
                on_restore(value)

        def _serialize_to_tensors(self) -> dict[str, Tensor]:
            # The base class takes only strings, which would copy the whole state.
            return {"py_state": tf.convert_to_tensor(self.serialize())}

        @tf.autograph.experimental.do_not_convert
        def _copy_trackable_to_cpu(self, object_map: ObjectMap) -> None:
            # From the second save on, TensorFlow calls this in a function that it traces once.
            if on_copy := self.on_copy:
                tf.py_function(lambda: on_copy(object_map), [], [])

    return Child


class Children:
    """The objects that stand for one optimizer's state in a checkpoint, by their names."""

    def __init__(self, content: Content) -> None:
        self._content = content
        # A name always gives the same object, since a restore's status tells them by identity.
        self._by_name: dict[str, Any] = {}
        # The names that asynchronous saves have copied.
        self._copied: list[str] = []

    def to_save(self) -> dict[str, Any]:
        from tensorflow.python.checkpoint.checkpoint_context import in_async_metrics_context

        # An asynchronous save asks again from its own thread, while training changes the names.
        names = self._copied if in_async_metrics_context() else self._names()
        children = {name: self._named(name) for name in names}
        self._named(_HEADER).on_copy = self._copy
        return children

    def to_restore(self, name: str, optimizer: Any) -> object | None:
        if name == _STOCK_CHILD:
            self._content.found_other_optimizer()
        if name != _HEADER:
            return None
        child: Any = self._named(name)
        child.on_restore = functools.partial(self._restore, optimizer._deferred_dependencies)
        return child

    def _restore(self, deferred: dict[str, list[Any]], header: bytes) -> None:
        names = [name for name in deferred if name.startswith(_ARRAY_PREFIX)]
        positions = {name.removeprefix(_ARRAY_PREFIX): deferred.pop(name)[-1] for name in names}
        # The restore's status is to count them as consumed.
        for name, position in zip(names, positions.values(), strict=True):
            position.bind_object(child := self._named(name))
            child._update_uid = position.checkpoint.restore_uid
        if self._content.restore(header, CheckpointArrays(positions)) and positions:
            # Nor may it miss the arrays that a conversion has filled under other names.
            matched = next(iter(positions.values())).checkpoint.object_by_proto_id
            for child in map(self._named, set(self._names()) - {_HEADER, *names}):
                matched[id(child)] = child

    def _copy(self, object_map: ObjectMap) -> None:
        """Copies the state of this moment to the host, for a save that is written later."""
        import tensorflow as tf

        names = self._names()
        # Names are never dropped, since another checkpoint may still be writing them.
        self._copied = list(dict.fromkeys([*self._copied, *names]))
        for name in self._copied:
            child = self._named(name)
            with tf.device("CPU:0"):
                copy = tf.identity(child.value() if name in names else 0)
            object_map[child] = _child_class()(functools.partial(tf.convert_to_tensor, copy))

    def _names(self) -> list[str]:
        return [_HEADER, *(_ARRAY_PREFIX + key for key in self._content.array_keys())]

    def _named(self, name: str) -> Any:
        if name not in self._by_name:
            array = functools.partial(self._content.array, name.removeprefix(_ARRAY_PREFIX))
            self._by_name[name] = _child_class()(self._content.header if name == _HEADER else array)
            self._by_name[name]._maybe_initialize_trackable()
        return self._by_name[name]


def checkpointed_through(children_of: Callable[[Any], Children]) -> Callable[[Class], Class]:
    """A class decorator that gives an optimizer TensorFlow's two hooks."""

    def children(self: Any, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type == "checkpoint":
            return children_of(self).to_save()
        return {str(i): variable for i, variable in enumerate(self.variables)}

    def child(self: Any, name: str, cached_dependencies: Any = None) -> object | None:
        return children_of(self).to_restore(name, self)

    def decorate(cls: Any) -> Any:
        cls._trackable_children, cls._lookup_dependency = children, child
        cls._self_setattr_tracking = False
        return cls

    return decorate
