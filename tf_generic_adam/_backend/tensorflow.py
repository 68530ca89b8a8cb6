"""Keras' TensorFlow backend: XLA functions that update variables in place, on each replica."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam._backend import base
from tf_generic_adam._backend.replicas import sum_over_replicas
from tf_generic_adam._types import Kernel, Rows, Tensor, Tensors, Variable
from tf_generic_adam._variables import is_overwritten, path_of, working_dtype

# Sparse rows reach XLA in chunks of this many values, so their number never recompiles it.
CHUNK_VALUES = 2**16

abs, sqrt, log1p, expm1, isfinite = tf.abs, tf.sqrt, tf.math.log1p, tf.math.expm1, tf.math.is_finite
maximum, right_shift, bitcast, take = tf.maximum, tf.bitwise.right_shift, tf.bitcast, tf.gather
all, max, sum = tf.reduce_all, tf.reduce_max, tf.reduce_sum
concat, reshape, stack, unstack, split = tf.concat, tf.reshape, tf.stack, tf.unstack, tf.split
ones_like, zeros_like, segment_sum = tf.ones_like, tf.zeros_like, tf.math.unsorted_segment_sum
# AutoGraph would rewrite and slow down code that has no use for it.
as_written = tf.autograph.experimental.do_not_convert


def widest_float() -> str:
    return "float64"


def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return tf.minimum(tf.maximum(x, low), high)


def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return tf.where(condition, tf.constant(x, y.dtype) if isinstance(x, float) else x, y)


def put(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return tf.tensor_scatter_nd_update(x, indices[:, None], rows)


def _native(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def _sum_over_replicas(gradients: Sequence[Any], variables: Sequence[Variable]) -> list[Any]:
    context = tf.distribute.get_replica_context()
    results = list(gradients)
    if context is None or context.num_replicas_in_sync == 1:
        return results
    terms = {}
    for i, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
        if gradient is None:
            continue
        if is_overwritten(variable):
            results[i] = tf.reduce_max(context.all_gather(gradient[None], axis=0), axis=0)
        elif isinstance(gradient, Rows):
            terms[i] = tf.IndexedSlices(gradient.values, gradient.indices)
        else:
            terms[i] = tf.cast(gradient, working_dtype(variable))
    for i, total in sum_over_replicas(terms).items():
        is_sparse = isinstance(total, tf.IndexedSlices)
        results[i] = Rows(total.indices, total.values) if is_sparse else total
    return results


def _checks(gradients: Sequence[Any], variables: Sequence[Variable]) -> Iterator[Any]:
    """Checks what is known only when the function runs."""
    for gradient, variable in zip(gradients, variables, strict=True):
        if isinstance(gradient, Rows):
            rows = variable.shape[0]
            valid = tf.reduce_all((gradient.indices >= 0) & (gradient.indices < rows))
            message = f"Row indices for {path_of(variable)} must be in [0, {rows}). Received:"
            yield tf.Assert(valid, [message, gradient.indices], summarize=20)
        elif tf.is_symbolic_tensor(gradient) and gradient.op.type == "EnsureShape":
            yield gradient


class _Bytes(tf.train.experimental.PythonState):
    def __init__(self, save: Callable[[], bytes], load: Callable[[bytes], None]) -> None:
        self._save, self._load = save, load

    def _serialize_to_tensors(self) -> Any:
        if tf.inside_function():
            raise RuntimeError(
                "A `tf.function` would write GenericAdam's state as it was when traced. Save "
                "the `tf.train.Checkpoint` outside the function."
            )
        return super()._serialize_to_tensors()

    def serialize(self) -> bytes:
        return self._save()

    def deserialize(self, string_value: bytes) -> None:
        self._load(string_value)


class Runtime(base.Runtime):
    packs = True

    def __init__(self) -> None:
        super().__init__()
        self.strategy = tf.distribute.get_strategy()
        self.replica = 0

    @contextlib.contextmanager
    def outside_trace(self) -> Iterator[None]:
        enter = (
            not tf.distribute.has_strategy() and tf.distribute.get_strategy() is not self.strategy
        )
        with tf.init_scope(), self.strategy.scope() if enter else contextlib.nullcontext():
            yield

    def beside(self, variable: Variable) -> contextlib.AbstractContextManager[Any]:
        return self.strategy.extended.colocate_vars_with(_native(variable))

    def device(self, variable: Variable) -> str:
        return self._local(variable).device

    def check_placement(self, variable: Variable) -> None:
        if not self.strategy.extended.variable_created_in_scope(_native(variable)):
            raise ValueError(
                f"Variable '{variable.name}' and the optimizer belong to different "
                "distribution strategies. Create both inside the same `strategy.scope()`."
            )

    def initialize(self, variable: Variable, value: Tensor) -> None:
        for local in self._copies(variable):
            local.assign(keras.ops.convert_to_tensor(value, variable.dtype))

    def checkpoint_entry(self, save: Callable[[], bytes], load: Callable[[bytes], None]) -> Any:
        return _Bytes(save, load)

    def is_traced(self, value: Tensor) -> bool:
        return tf.is_symbolic_tensor(value)

    def as_gradient(self, gradient: Any, dtype: str) -> Tensor | Rows:
        if isinstance(gradient, tf.IndexedSlices):
            return Rows(*map(tf.convert_to_tensor, (gradient.indices, gradient.values)))
        if isinstance(gradient, tf.Tensor):
            return gradient
        return tf.convert_to_tensor(super().as_gradient(gradient, dtype))

    def with_shape(self, gradient: Any, shape: Sequence[int | None]) -> Any:
        if isinstance(gradient, Rows):
            return Rows(
                self.with_shape(gradient.indices, (None,)),
                self.with_shape(gradient.values, (None, *shape[1:])),
            )
        return (
            gradient
            if gradient.shape.is_subtype_of(tf.TensorShape(shape))
            else tf.ensure_shape(gradient, shape)
        )

    def on_each_copy(
        self, update: Callable[..., None], gradients: Sequence[Any], variables: Sequence[Variable]
    ) -> None:
        gradients = _sum_over_replicas(gradients, variables)

        def across_replicas(strategy: tf.distribute.Strategy, gradients: Any) -> None:
            for replica in range(len(self._copies(variables[0]))):
                runtime = copy.copy(self)
                runtime.replica = replica
                local = tf.nest.map_structure(runtime._local, gradients)
                with (
                    runtime.on_device_of(variables[0]),
                    # Nothing may change before the gradients have passed their checks.
                    tf.control_dependencies(list(_checks(local, variables))),
                ):
                    update(runtime, local)

        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            tf.distribute.get_replica_context().merge_call(across_replicas, args=(gradients,))
        else:
            across_replicas(self.strategy, gradients)

    def on_device_of(self, variable: Variable) -> contextlib.AbstractContextManager[Any]:
        return tf.device(self.device(variable))

    def read(self, variable: Variable) -> Tensor:
        return tf.convert_to_tensor(self._local(variable))

    def write(self, variable: Variable, value: Tensor) -> Any:
        return self._local(variable).assign(value, read_value=False)

    def constant(self, array: Any) -> Tensor:
        return tf.constant(array)

    def is_tracing(self, variable: Variable) -> bool:
        return not tf.executing_eagerly()

    def add(self, variable: Variable, value: Tensor) -> Any:
        return self._local(variable).assign_add(value, read_value=False)

    def in_turn(self, action: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        # Chained, they run on one thread. That takes a tenth off 500 small variables.
        results: list[Any] = []
        for arguments in list(zip(*columns, strict=True)):
            with tf.control_dependencies(results[-1:]):
                results.append(action(*arguments))
        return results

    def compile(self, kernel: Kernel, jit: bool) -> Kernel:
        in_place = functools.partial(super().call, kernel)

        def generic_adam(variables: dict[str, tf.Variable], args: Sequence[Any]) -> Tensors:
            return in_place(variables, args)

        # Variables are arguments, so that those of one shape share one compiled function.
        return tf.function(generic_adam, jit_compile=True, autograph=False) if jit else generic_adam

    def call(self, kernel: Kernel, variables: dict[str, Variable], args: Sequence[Any]) -> Tensors:
        return kernel({name: self._local(v) for name, v in variables.items()}, args)

    def when(
        self, condition: Tensor, action: Callable[[], None], variables: list[Variable]
    ) -> None:
        tf.cond(condition, action, lambda: None)

    def checked(self, value: Tensor, condition: Tensor, message: str) -> Tensor:
        with tf.control_dependencies([tf.Assert(condition, [message, value])]):
            return tf.identity(value)

    def merged(self, rows: Rows) -> Rows:
        # Sorting keeps every shape static, as the caller's own XLA function needs.
        order = tf.argsort(rows.indices)
        indices = tf.gather(rows.indices, order)
        previous = tf.pad(indices, [[1, 0]], constant_values=-1)[:-1]
        sorted_places = tf.cumsum(tf.cast(indices != previous, tf.int32)) - 1
        places = tf.math.unsorted_segment_sum(sorted_places, order, tf.size(order))
        length = tf.size(order) + 1  # XLA cannot gather from an empty tensor.
        return Rows(
            tf.maximum(tf.math.unsorted_segment_max(indices, sorted_places, length), -1),
            tf.math.unsorted_segment_sum(rows.values, places, length),
        )

    def in_chunks(self, rows: Rows, action: Callable[[Rows], None]) -> None:
        size = math.ceil(CHUNK_VALUES / (math.prod(rows.values.shape[1:]) or 1))
        count = tf.reduce_sum(tf.cast(rows.indices >= 0, tf.int32))

        def chunk(start: Tensor) -> list[Tensor]:
            # The last row fills the last chunk: writing one result twice does no harm.
            places = tf.minimum(start + tf.range(size), count - 1)
            action(Rows(tf.gather(rows.indices, places), tf.gather(rows.values, places)))
            return [start + size]

        tf.while_loop(lambda start: start < count, chunk, [tf.constant(0)], parallel_iterations=1)

    def _copies(self, value: Any) -> Sequence[Any]:
        value = _native(value)
        return value.values if isinstance(value, tf.distribute.DistributedValues) else [value]

    def _local(self, value: Any) -> Any:
        copies = self._copies(value)
        return copies[self.replica % len(copies)]
