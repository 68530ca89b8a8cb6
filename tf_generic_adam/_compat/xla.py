"""An undocumented hint to XLA's CPU compiler. It changes no result."""

from collections.abc import Callable

import tensorflow as tf

from tf_generic_adam._compat.versions import at_least

CAN_BE_ONE_KERNEL = at_least(tf.__version__, 2, 21)
# A serialised xla.FrontendAttributes: compile this call as one kernel, and do not inline it.
_ONE_KERNEL = b"\n\x1a\n\x12xla_cpu_small_call\x12\x04true\n\x13\n\ninlineable\x12\x05false"


def as_one_kernel(
    function: Callable[[list[tf.Tensor]], list[tf.Tensor]], inputs: list[tf.Tensor]
) -> list[tf.Tensor]:
    """Calls `function`, which returns tensors like its inputs, inside an XLA function."""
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
