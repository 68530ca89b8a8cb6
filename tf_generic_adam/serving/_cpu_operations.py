"""Replacements for operations that a CPU without XLA would refuse, or get wrong.

A saved node does not tell its inputs' sizes, so each replacement reads them as it runs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tf_generic_adam._compat.serving import NEEDS_XLA

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_TRANSPOSED_CONVOLUTIONS = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")


@dataclasses.dataclass(frozen=True)
class Replacement:
    """A function to call in place of a node, and the specs to trace it with."""

    function: Callable[..., tf.Tensor]
    inputs: Sequence[tf.TensorSpec]


def replacement_for(node: NodeDef, function: FunctionDef) -> Replacement | None:
    """What to run in place of a node of `function`, if anything."""
    if node.op == "Mean" and _dtype(node, "T") == tf.float16:
        keepdims = "keep_dims" in node.attr and node.attr["keep_dims"].b
        return Replacement(functools.partial(_mean, keepdims=keepdims), _specs(node, "T", "Tidx"))
    if node.op == "XlaDynamicUpdateSlice":
        return Replacement(_update_slice, _specs(node, "T", "T", "Tindices"))
    if node.op in _CONVOLUTIONS + _TRANSPOSED_CONVOLUTIONS:
        return _Convolution(node).replacement(was_compiled=NEEDS_XLA in function.attr)
    if node.op == "Reshape" and _constant(node.input[1], function) == [-1, -1]:
        return Replacement(_flatten, _specs(node, "T", "Tshape"))
    return None


def _dtype(node: NodeDef, attribute: str) -> tf.DType:
    """A node's dtype attribute. A saved node omits a default, which for an index is int32."""
    return tf.as_dtype(node.attr[attribute].type) if attribute in node.attr else tf.int32


def _specs(node: NodeDef, *dtype_attributes: str) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(None, _dtype(node, attribute)) for attribute in dtype_attributes]


def _integers(node: NodeDef, attribute: str) -> list[int]:
    return list(node.attr[attribute].list.i) if attribute in node.attr else []


def _constant(tensor_name: str, function: FunctionDef) -> object:
    """The value of a tensor of `function`, or None if it is no constant."""
    name = tensor_name.partition(":")[0]
    for node in function.node_def:
        if node.name == name and node.op == "Const":
            return tf.make_ndarray(node.attr["value"].tensor).tolist()
    return None


def _flatten(x: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Replaces a reshape to `[-1, -1]`, which older Keras' `Flatten` makes for unknown sizes."""
    return tf.reshape(x, [tf.shape(x)[0], -1])


def _mean(x: tf.Tensor, axes: tf.Tensor, keepdims: bool) -> tf.Tensor:
    """A mean that sums in float32. The CPU would sum float16 in float16, which overflows."""
    return tf.cast(tf.reduce_mean(tf.cast(x, tf.float32), axes, keepdims), x.dtype)


def _update_slice(x: tf.Tensor, update: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """`keras.ops.slice_update` without XLA. It too moves the start so that the update fits."""
    room = tf.shape(x, tf.int64) - tf.shape(update, tf.int64)
    start = tf.clip_by_value(tf.cast(start, tf.int64), 0, room)
    positions = tf.where(tf.ones_like(update, tf.bool)) + start
    return tf.tensor_scatter_nd_update(x, positions, tf.reshape(update, [-1]))


class _Convolution:
    """Rewrites a convolution in the forms that a CPU has.

    A CPU wants the channels last, and only its `Conv2D` takes groups or a dilation.
    """

    def __init__(self, node: NodeDef) -> None:
        self.operation = node.op
        self.dtype = _dtype(node, "T")
        self.rank = 5 if "3D" in node.op else 4
        self.channels_first = "data_format" in node.attr and b"NC" in node.attr["data_format"].s
        self.order = [0, *range(2, self.rank), 1] if self.channels_first else [*range(self.rank)]
        dilations = _integers(node, "dilations") or [1] * self.rank
        self.dilations = [dilations[axis] for axis in self.order]
        self.strides = [_integers(node, "strides")[axis] for axis in self.order]
        self.options = {"strides": self.strides, "padding": node.attr["padding"].s}
        if pads := _integers(node, "explicit_paddings"):
            pairs = [pads[2 * axis : 2 * axis + 2] for axis in self.order]
            self.options["explicit_paddings"] = [pad for pair in pairs for pad in pair]

    def replacement(self, was_compiled: bool) -> Replacement | None:
        dilated = max(self.dilations) > 1 and self.operation != "Conv2D"
        may_have_groups = was_compiled and self.operation in ("Conv2D", "Conv3D")
        if not (self.channels_first or dilated or may_have_groups):
            return None
        tensor = tf.TensorSpec([None] * self.rank, self.dtype)
        if self.operation in _CONVOLUTIONS:
            return Replacement(self._forward, [tensor, tensor])
        return Replacement(self._transposed, [tf.TensorSpec([self.rank], tf.int32), tensor, tensor])

    def _forward(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        x, kernel = tf.transpose(x, self.order), self._dilate(kernel)
        if self.operation == "Conv3D":
            y = self._by_group(x, kernel)
        elif self.operation == "Conv2D" and self.strides[1] == self.strides[2]:
            y = tf.cond(
                tf.shape(kernel)[2] == 1,
                lambda: self._by_channel(x, kernel),
                lambda: self._convolve(x, kernel),
            )
        else:
            y = self._convolve(x, kernel)
        return self._in_original_order(y)

    def _transposed(self, shape: tf.Tensor, kernel: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        y = getattr(tf.raw_ops, self.operation)(
            input_sizes=tf.gather(shape, self.order),
            filter=self._dilate(kernel),
            out_backprop=tf.transpose(x, self.order),
            **self.options,
        )
        return self._in_original_order(y)

    def _convolve(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return getattr(tf.raw_ops, self.operation)(input=x, filter=kernel, **self.options)

    def _by_channel(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """A convolution with a group for each channel, as in ConvNeXt. `Conv2D` is slow at it."""
        kernel = tf.reshape(kernel, [tf.shape(kernel)[0], tf.shape(kernel)[1], tf.shape(x)[3], -1])
        return tf.raw_ops.DepthwiseConv2dNative(input=x, filter=kernel, **self.options)

    def _by_group(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """A grouped 3D convolution, as one plain convolution for each group."""
        groups = tf.shape(x)[4] // tf.shape(kernel)[3]

        def split_channels(tensor: tf.Tensor) -> tf.Tensor:
            shape = tf.unstack(tf.shape(tensor))
            split = tf.reshape(tensor, [*shape[:4], groups, shape[4] // groups])
            return tf.transpose(split, [4, 0, 1, 2, 3, 5])

        pairs = split_channels(x), split_channels(kernel)
        y = tf.map_fn(lambda pair: self._convolve(*pair), pairs, fn_output_signature=x.dtype)
        y = tf.transpose(y, [1, 2, 3, 4, 0, 5])
        return tf.reshape(y, [*tf.unstack(tf.shape(y))[:4], tf.shape(kernel)[4]])

    def _dilate(self, kernel: tf.Tensor) -> tf.Tensor:
        """Puts zeros between the kernel's taps."""
        for axis, rate in enumerate(self.dilations[1:-1]):
            if rate > 1:
                taps = tf.shape(kernel)[axis]
                places = tf.range((taps - 1) * rate + 1)
                padded = tf.pad(kernel, [[0, int(i == axis)] for i in range(self.rank)])
                sources = tf.where(places % rate == 0, places // rate, taps)
                kernel = tf.gather(padded, sources, axis=axis)
        return kernel

    def _in_original_order(self, y: tf.Tensor) -> tf.Tensor:
        return tf.transpose(y, [self.order.index(axis) for axis in range(self.rank)])
