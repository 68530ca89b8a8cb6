"""How the state is spread over devices on JAX."""

import math
from typing import Any

import jax
import keras
from jax.sharding import NamedSharding, PartitionSpec

from tf_generic_adam._compat.optimizer import layout_of
from tf_generic_adam._types import Shape, Tensor, Variable


def resharded(tensor: Tensor, like: Tensor | None) -> Tensor:
    """`tensor` with the sharding of `like`, or with none.

    Only over a mesh's explicit axes is a sharding part of the type. Over others, XLA chooses.
    """
    own = jax.typeof(tensor).sharding
    wanted = PartitionSpec() if like is None else jax.typeof(like).sharding.spec
    if not any(own.spec) and not any(wanted):
        return tensor
    # Outside a trace, only the array itself knows its devices.
    source: Any = like if any(wanted) else tensor
    mesh = (jax.typeof(source) if isinstance(source, jax.core.Tracer) else source).sharding.mesh
    return jax.sharding.reshard(tensor, NamedSharding(mesh, wanted))


def sharding_of(variable: Variable) -> NamedSharding | None:
    """How a variable lies on a mesh of several devices, if it does."""
    layout = layout_of(variable) or getattr(variable.value, "sharding", None)
    sharding = getattr(layout, "backend_layout", layout)
    return sharding if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1 else None


def over_batch_axis(weight: Variable, pack: Shape | None) -> NamedSharding | None:
    """The sharding of a slot under `shard_state`: the weight's, and the batch axis on top.

    A pack takes only the mesh from its first weight.
    """
    if (sharding := sharding_of(weight)) is None:
        return None
    distribution, mesh = keras.distribution.distribution(), sharding.mesh
    if (batch_axis := getattr(distribution, "batch_dim_name", None)) not in mesh.shape:
        raise ValueError(
            "`shard_state` spreads the state over the batch axis of a `keras.distribution`, but "
            f"none is in force for '{weight.path}'. Call `set_distribution` with a `DataParallel` "
            "or `ModelParallel` before you create the model. Received: shard_state=True"
        )
    shape, own = (pack, []) if pack else (tuple(weight.shape), list(sharding.spec))
    axes = [keras.tree.flatten(each or []) for each in own + [None] * (len(shape) - len(own))]
    # Axes that are whole come first, and of those the first that the devices divide.
    for names, length in sorted(zip(axes, shape, strict=True), key=lambda pair: len(pair[0])):
        parts = math.prod(mesh.shape[name] for name in [*names, batch_axis])
        if length % parts == 0 and batch_axis not in keras.tree.flatten(axes):
            names.append(batch_axis)
    return NamedSharding(mesh, PartitionSpec(*(tuple(names) or None for names in axes)))
