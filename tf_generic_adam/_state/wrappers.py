"""Finds the `LossScaleOptimizer` around an optimizer, to which Keras gives it no reference."""

import gc

import keras

from tf_generic_adam._types import Variable


def loss_scalers_around(own_variable: Variable) -> list[keras.optimizers.LossScaleOptimizer]:
    """The wrappers that list one of the optimizer's variables. Slow, so not for every update."""
    return [
        wrapper
        for wrapper in gc.get_objects()
        # A wrapper whose constructor failed has no inner optimizer.
        if issubclass(type(wrapper), keras.optimizers.LossScaleOptimizer)
        and "inner_optimizer" in vars(wrapper)
        and any(variable is own_variable for variable in wrapper.variables)
    ]
