"""Proxies that take the place of a model's optimizers and losses while its step is traced.

They let a step that was written for one process, Keras' or the user's, run on many replicas.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import keras

from tf_generic_adam._compat.distribute import compiled_losses_wrapped
from tf_generic_adam._objects import Kind, held, layers_of
from tf_generic_adam.distribute._step.changes import OptimizerCall, TfGradient
from tf_generic_adam.distribute._step.losses import LossProxy, regularizer_proxy

OnCall: TypeAlias = Callable[[OptimizerCall, list[TfGradient]], None]


class _OptimizerProxy:
    """Looks like an optimizer, but hands each call to `on_call` and changes nothing."""

    def __init__(self, optimizer: keras.Optimizer, on_call: OnCall) -> None:
        self._optimizer, self._on_call = optimizer, on_call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def apply(
        self,
        grads: Sequence[TfGradient],
        trainable_variables: Iterable[keras.Variable] | None = None,
    ) -> None:
        if trainable_variables is None:
            raise ValueError(
                "`distribute` needs the variables with the gradients. Call "
                "`optimizer.apply(gradients, variables)`."
            )
        self._on_call(OptimizerCall(self._optimizer, list(trainable_variables)), list(grads))

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[TfGradient, keras.Variable]]
    ) -> keras.Variable:
        self.apply(*zip(*grads_and_vars, strict=True))
        return self._optimizer.iterations


def optimizers_replaced(
    model: keras.Model, on_call: OnCall
) -> contextlib.AbstractContextManager[None]:
    """Replaces each optimizer of the model by an `_OptimizerProxy`, for a while."""
    return _replaced(model, keras.Optimizer, lambda real: _OptimizerProxy(real, on_call))


@contextlib.contextmanager
def losses_replaced(model: keras.Model) -> Iterator[None]:
    """Replaces each loss and activity regularizer of the model by a proxy, for a while."""

    def wrap(loss: keras.Loss) -> LossProxy | keras.Loss:
        # A `__call__` of the user's own may take other arguments.
        return LossProxy(loss) if type(loss).__call__ is keras.Loss.__call__ else loss

    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(model, keras.Loss, wrap))
        for layer in layers_of(model):
            if isinstance(layer, keras.Model):
                stack.enter_context(compiled_losses_wrapped(layer, LossProxy))
            if (regularizer := layer.activity_regularizer) is not None:
                stack.callback(setattr, layer, "activity_regularizer", regularizer)
                layer.activity_regularizer = regularizer_proxy(regularizer)
        yield


@contextlib.contextmanager
def _replaced(
    model: keras.Model, kind: type[Kind], wrap: Callable[[Kind], object]
) -> Iterator[None]:
    """Replaces each `kind` in the layers' attributes by `wrap` of it, for a while."""

    def swapped(value: Any) -> object:
        if isinstance(value, kind):
            return wrap(value)
        if not held(value, kind):
            return value
        if isinstance(value, dict):
            return {key: swapped(item) for key, item in value.items()}
        return [swapped(item) for item in value]

    with contextlib.ExitStack() as stack:
        # Through `vars`, so that Keras does not start to track a proxy.
        for layer in layers_of(model):
            attributes: dict[str, Any] = vars(layer)
            for name, value in list(attributes.items()):
                if (new := swapped(value)) is not value:
                    stack.callback(attributes.update, {name: value})
                    attributes[name] = new
        yield
