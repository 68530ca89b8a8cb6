"""Proxies that take the place of some methods of a model's objects while its step is traced.

They let a step that was written for one process, Keras' or the user's, run on many replicas. The
objects stay where they are, so the step finds its own optimizers and losses, in its own containers.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_generic_adam._compat.distribute import compiled_losses_wrapped
from tf_generic_adam._objects import find, layers_of, optimizers_of
from tf_generic_adam.distribute._step.changes import OptimizerCall, TfGradient
from tf_generic_adam.distribute._step.context import step_context
from tf_generic_adam.distribute._step.losses import LossProxy, regularizer_proxy, sums_activity
from tf_generic_adam.distribute._step.metrics import OnUpdate, UpdateProxy, metrics_of

OnCall: TypeAlias = Callable[[OptimizerCall, list[TfGradient]], None]


@contextlib.contextmanager
def optimizers_replaced(model: keras.Model, on_call: OnCall) -> Iterator[None]:
    """Hands each call of one of the model's optimizers to `on_call`, for a while."""

    def apply(
        optimizer: keras.Optimizer,
        grads: Sequence[TfGradient],
        trainable_variables: Iterable[keras.Variable] | None = None,
    ) -> None:
        if trainable_variables is None:
            raise ValueError(
                "`distribute` needs the variables with the gradients. Call "
                "`optimizer.apply(gradients, variables)`."
            )
        on_call(OptimizerCall(optimizer, list(trainable_variables)), list(grads))

    with contextlib.ExitStack() as stack:
        for optimizer in optimizers_of(model):
            _replace(stack, optimizer, "apply", functools.partial(apply, optimizer))
        yield


@contextlib.contextmanager
def losses_replaced(model: keras.Model) -> Iterator[None]:
    """Has a proxy compute each loss and activity penalty of the model, for a while."""
    with contextlib.ExitStack() as stack:
        for layer in layers_of(model):
            if isinstance(layer, keras.Model):
                wrap = functools.partial(LossProxy, is_compiled=True)
                stack.enter_context(compiled_losses_wrapped(layer, wrap))
            if (regularizer := layer.activity_regularizer) is not None and sums_activity():
                proxy = regularizer_proxy(regularizer)
                if isinstance(regularizer, keras.Regularizer):
                    # A copy, since the same object may penalize a kernel too.
                    proxy = _replace_call(stack, copy.copy(regularizer), proxy)
                _replace(stack, layer, "activity_regularizer", proxy)
        for loss in find(model, keras.Loss):
            # A `__call__` of the user's own may take other arguments.
            if type(loss).__call__ is keras.Loss.__call__:
                _replace_call(stack, loss, LossProxy(loss, is_compiled=False))
        yield


@contextlib.contextmanager
def metrics_replaced(model: keras.Model, on_update: OnUpdate) -> Iterator[None]:
    """Has an `UpdateProxy` update each metric of the model, for a while."""
    with contextlib.ExitStack() as stack:
        for metric in metrics_of(model):
            _replace(stack, metric, "update_state", UpdateProxy(metric, on_update))
        yield


@contextlib.contextmanager
def dummies_unmasked(model: keras.Model) -> Iterator[None]:
    """Shows each layer the dummy example of a replica without examples unmasked, for a while.

    Its zeros look like padding, and cuDNN's recurrent layers refuse a sequence of padding alone.
    """

    def unmasking(call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def proxy(*args: Any, **kwargs: Any) -> Any:
            context, mask = step_context(), kwargs.get("mask")
            if context and isinstance(mask, tf.Tensor) and mask.dtype == tf.bool:
                kwargs["mask"] = mask | tf.equal(context.examples, 0)
            return call(*args, **kwargs)

        return proxy

    with contextlib.ExitStack() as stack:
        for layer in layers_of(model):
            if "mask" in inspect.signature(layer.call).parameters:
                _replace(stack, layer, "call", unmasking(layer.call))
        yield


def _replace(stack: contextlib.ExitStack, owner: object, name: str, proxy: object) -> None:
    """Sets an attribute until `stack` closes: through `vars`, so that Keras does not track it."""
    attributes = vars(owner)
    if name in attributes:
        stack.callback(attributes.update, {name: attributes[name]})
    else:
        stack.callback(attributes.pop, name, None)
    attributes[name] = proxy


def _replace_call(stack: contextlib.ExitStack, owner: Any, proxy: Callable[..., Any]) -> Any:
    """Sends calls of `owner` to `proxy` until `stack` closes, and returns `owner`.

    Python looks for `__call__` in the class alone, so the object gets a subclass of the same name.
    """
    kind = type(owner)
    stack.callback(setattr, owner, "__class__", kind)
    members = {"__call__": staticmethod(proxy), "__module__": kind.__module__}
    owner.__class__ = type(kind.__name__, (kind,), members)
    return owner
