"""Stand-ins for a model's optimizers and losses, through which its own step is shared out."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import keras

from tf_generic_adam._compat.distribute import compiled_losses_wrapped, held, layers_of
from tf_generic_adam.distribute._step.changes import Gradient, Update
from tf_generic_adam.distribute._step.losses import SharedLoss, shared_activity_regularizer

OnUpdate: TypeAlias = Callable[[Update, list[Gradient]], None]


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """The model's own, and any other in an attribute of it or of a layer."""
    found = held([*map(vars, layers_of(model))], keras.Optimizer)
    return list({id(optimizer): optimizer for optimizer in found}.values())


class _Optimizer:
    """Passes each call's gradients on, and changes nothing."""

    def __init__(self, optimizer: keras.Optimizer, on_update: OnUpdate) -> None:
        self._optimizer, self._on_update = optimizer, on_update

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def apply(self, grads: Sequence[Gradient], trainable_variables: Any = None) -> None:
        if trainable_variables is None:
            raise ValueError(
                "`distribute` needs the variables with the gradients. Call "
                "`optimizer.apply(gradients, variables)`."
            )
        self._on_update(Update(self._optimizer, list(trainable_variables)), list(grads))

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Gradient, Any]]) -> Any:
        self.apply(*zip(*grads_and_vars, strict=True))
        return self._optimizer.iterations


def optimizers_replaced(
    model: keras.Model, on_update: OnUpdate
) -> contextlib.AbstractContextManager[None]:
    return _replaced(model, keras.Optimizer, lambda real: _Optimizer(real, on_update))


@contextlib.contextmanager
def losses_replaced(model: keras.Model) -> Iterator[None]:
    def wrap(loss: keras.Loss) -> Any:
        # A `__call__` of the user's own may take other arguments.
        return SharedLoss(loss) if type(loss).__call__ is keras.Loss.__call__ else loss

    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(model, keras.Loss, wrap))
        for layer in layers_of(model):
            if isinstance(layer, keras.Model):
                stack.enter_context(compiled_losses_wrapped(layer, SharedLoss))
            if (regularizer := layer.activity_regularizer) is not None:
                stack.callback(setattr, layer, "activity_regularizer", regularizer)
                layer.activity_regularizer = shared_activity_regularizer(regularizer)
        yield


@contextlib.contextmanager
def _replaced(model: keras.Model, kind: type, wrap: Callable[[Any], Any]) -> Iterator[None]:
    def swapped(value: Any) -> Any:
        if isinstance(value, kind):
            return wrap(value)
        if not any(held(value, kind)):
            return value
        if isinstance(value, dict):
            return {key: swapped(item) for key, item in value.items()}
        return [swapped(item) for item in value]

    with contextlib.ExitStack() as stack:
        # Through `vars`, so that Keras does not start to track a stand-in.
        for layer in layers_of(model):
            attributes: dict[str, Any] = vars(layer)
            for name, value in list(attributes.items()):
                if (new := swapped(value)) is not value:
                    stack.callback(attributes.update, {name: value})
                    attributes[name] = new
        yield
