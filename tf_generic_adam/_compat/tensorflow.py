"""The private names of TensorFlow that the update relies on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import dynamic_slice, optimization_barrier
from tensorflow.python.eager.context import context
from tensorflow.python.framework.config import is_op_determinism_enabled
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from tf_generic_adam._compat.versions import at_least

__all__ = ["dynamic_slice", "is_op_determinism_enabled", "optimization_barrier"]

CAN_BE_ONE_KERNEL = at_least(tf.__version__, 2, 21)
# A serialised xla.FrontendAttributes: compile this call as one kernel, and do not inline it.
_ONE_KERNEL = b"\n\x1a\n\x12xla_cpu_small_call\x12\x04true\n\x13\n\ninlineable\x12\x05false"


def is_tracing_for_xla() -> bool:
    """Whether the operations that are being made belong to a function with `jit_compile=True`."""
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and bool(GraphOrParentsInXlaContext(graph))


@contextlib.contextmanager
def without_op_callbacks() -> Iterator[None]:
    """Suspends the hooks that follow each operation, as those of `enable_check_numerics` do."""
    callbacks = list(context().op_callbacks)
    for callback in callbacks:
        context().remove_op_callback(callback)
    try:
        yield
    finally:
        for callback in callbacks:
            context().add_op_callback(callback)


def last_variable_creator(creator: Callable[..., tf.Variable]) -> Any:
    """As `tf.variable_creator_scope`, for a creator that runs after those of any strategy."""
    # A strategy's has the priority 100. That of `tf.function`, which calls no other, has 50.
    return tf.compat.v1.get_default_graph()._variable_creator_scope(creator, priority=99)


def as_one_kernel(
    function: Callable[[list[tf.Tensor]], list[tf.Tensor]], inputs: list[tf.Tensor]
) -> list[tf.Tensor]:
    """Calls `function`, which returns tensors like its inputs, inside an XLA function.

    An undocumented hint has XLA's CPU compiler make one kernel of it. That changes no result.
    """
    if not CAN_BE_ONE_KERNEL:
        return function(inputs)
    branch = tf.function(function, autograph=False).get_concrete_function(inputs)
    # A case with one branch is the operation that hands its attributes on to an XLA call.
    results = tf.raw_ops.StatelessCase(
        branch_index=0,
        input=inputs + branch.captured_inputs,
        Tout=[x.dtype for x in inputs],
        branches=[branch],
        output_shapes=[x.shape for x in inputs],
    )
    results[0].op._set_attr("_XlaFrontendAttributes", tf.compat.v1.AttrValue(s=_ONE_KERNEL))
    return list(results)
