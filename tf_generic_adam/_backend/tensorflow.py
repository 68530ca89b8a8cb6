"""Keras' TensorFlow backend: XLA functions that update variables in place, on each replica."""

import contextlib
import copy
import functools
import math
import os
import platform
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam._backend import tensorflow_sparse as sparse
from tf_generic_adam._backend import tensorflow_tiling as tilings
from tf_generic_adam._backend.arrays import Arrays, count_by_constants
from tf_generic_adam._backend.replicas import join_over_replicas, sum_over_replicas
from tf_generic_adam._backend.runtime import Context, Function, Runtime
from tf_generic_adam._backend.tensorflow_dtypes import any_dtype
from tf_generic_adam._backend.tiling import Record, Tiling, Workload, at_once, map_record
from tf_generic_adam._compat import tensorflow as compat
from tf_generic_adam._saving.slices import sent
from tf_generic_adam._types import Gradient, Operand, Rows, Shape, Tensor, TensorLike, Variable
from tf_generic_adam._variables import is_overwritten, working_dtype

# Tiles use one core for a variable, and are as quick as about this many cores without them.
# Where their loop cannot be one kernel, they only serve to save memory.
CORES_THAT_TILES_REPLACE = 2 if compat.CAN_BE_ONE_KERNEL else 0


def _threads() -> int:
    """How many threads TensorFlow gives one operation."""
    # Only Linux can pin a process to some of the cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(tf.config.threading.get_intra_op_parallelism_threads() or cores or 1)


def _has_plugin_gpu() -> bool:
    """Whether there is a GPU, such as Apple's, that has neither XLA nor float64."""
    is_native = tf.test.is_built_with_gpu_support() and platform.system() != "Darwin"
    return not is_native and bool(tf.config.list_physical_devices("GPU"))


def _cast(x: TensorLike, dtype: str) -> Tensor:
    # `tf.cast` would read a Python number as float32.
    return tf.cast(x, dtype) if tf.is_tensor(x) else tf.constant(np.asarray(x, dtype))


def _where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    if isinstance(x, float):
        x = tf.constant(x, cast(Tensor, y).dtype)
    return tf.where(condition, x, y)


def _count_from(shape: Shape, start: Tensor, is_tile: bool) -> Tensor:
    # A kernel cannot see its device. But only a CPU has tiles, and has them for all that is large.
    if is_tile:
        return tf.reshape(tf.range(math.prod(shape)) + start, shape)
    return count_by_constants(ARRAYS, shape, start)


ARRAYS: Arrays = Arrays(
    precise_dtype=lambda: "float32" if _has_plugin_gpu() else "float64",
    index_dtype="int64",
    abs=tf.abs,
    sqrt=tf.sqrt,
    log1p=tf.math.log1p,
    expm1=tf.math.expm1,
    isfinite=tf.math.is_finite,
    ones_like=tf.ones_like,
    zeros_like=tf.zeros_like,
    maximum=tf.maximum,
    left_shift=tf.bitwise.left_shift,
    right_shift=tf.bitwise.right_shift,
    clip=lambda x, low, high: tf.minimum(tf.maximum(x, low), high),
    where=_where,
    all=tf.reduce_all,
    max=tf.reduce_max,
    sum=tf.reduce_sum,
    segment_sum=tf.math.unsorted_segment_sum,
    squared_size=lambda x: 2 * tf.nn.l2_loss(x),
    is_fusing=compat.is_tracing_for_xla,
    may_branch_on=lambda x: not compat.is_tracing_for_xla(),
    cond=tf.cond,
    barrier=lambda x: tf.ensure_shape(compat.optimization_barrier(x)[0], x.shape),
    cast=_cast,
    bitcast=tf.bitcast,
    float16_bits=lambda x: tf.cast(tf.bitcast(x, tf.int16), tf.int32),
    float16_of_bits=lambda x: tf.bitcast(tf.cast(x, tf.int16), tf.float16),
    reshape=tf.reshape,
    count_from=_count_from,
    take=tf.gather,
    concat=lambda tensors: tf.concat(tensors, 0),
    split=tf.split,
    stack=tf.stack,
    unstack=tf.unstack,
)


def _native(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def _copies(value: Any) -> Sequence[Any]:
    value = _native(value)
    return value.values if isinstance(value, tf.distribute.DistributedValues) else [value]


def _joined_over_replicas(gradient: Gradient, variable: Variable) -> tuple[Gradient, Gradient]:
    """The gradient as a term of a sum over replicas, or else already joined."""
    if gradient is None:
        return None, None
    if isinstance(gradient, Rows):
        return tf.IndexedSlices(gradient.values, gradient.indices), None
    if is_overwritten(variable):
        return None, tf.reduce_max(join_over_replicas(gradient[None]), axis=0)
    return tf.cast(gradient, working_dtype(variable)), None


def _with_shape(tensor: Tensor, shape: Sequence[int | None]) -> Tensor:
    is_known = tensor.shape.is_subtype_of(tf.TensorShape(shape))
    return tensor if is_known else tf.ensure_shape(tensor, shape)


def _in_turn(action: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
    """Chains small operations, so that one thread runs them. That saves a tenth of their time."""
    results: list[Any] = []
    for arguments in zip(*columns, strict=True):
        with tf.control_dependencies(results[-1:]):
            results.append(action(*arguments))
    return results


@functools.cache
def _in_place(kernel: Callable[..., Record], specs: Record) -> Callable[..., Record]:
    """One XLA function for all optimizers, since TensorFlow never frees what XLA has compiled.

    It takes handles. Traced with variables, it would fail once those had been collected.
    """

    def read(x: Tensor, spec: tf.TensorSpec | None) -> Tensor:
        if spec is None:
            return x
        return tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=x, dtype=spec.dtype), spec.shape)

    def write_or_return(value: Tensor, handle: Tensor, spec: tf.TensorSpec | None) -> Any:
        if spec is None:
            return value
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        return None

    def generic_adam(record: Record, *args: Any) -> Record:
        results = kernel(map_record(read, record, specs), *args)
        return map_record(write_or_return, results, record, specs)

    return cast(Callable[..., Record], tf.function(generic_adam, jit_compile=True, autograph=False))


class BackendRuntime(Runtime):
    def __init__(self) -> None:
        self.strategy = tf.distribute.get_strategy()
        if isinstance(self.strategy, tf.distribute.TPUStrategy):
            raise ValueError(
                "GenericAdam does not support `TPUStrategy`. On a TPU, use Keras' JAX backend."
            )
        # Which copy of mirrored variables this runtime reads and writes.
        self.replica = 0

    @staticmethod
    def as_written(function: Function) -> Function:
        # AutoGraph would rewrite and slow down code that has no use for it.
        return cast(Function, tf.autograph.experimental.do_not_convert(function))

    @contextlib.contextmanager
    def outside_trace(self) -> Iterator[None]:
        enter = (
            not tf.distribute.has_strategy() and tf.distribute.get_strategy() is not self.strategy
        )
        with tf.init_scope(), self.strategy.scope() if enter else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def placed_with(self, variable: Variable) -> Iterator[None]:
        # Remainders are small integers, which TensorFlow's own strategy cannot send.
        is_sent = isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy)
        with (
            self.strategy.extended.colocate_vars_with(_native(variable)),
            any_dtype() if is_sent else contextlib.nullcontext(),
        ):
            yield

    def check_can_shard_state(self) -> None:
        if self.replicas() > 1:
            raise ValueError(
                f"On TensorFlow, each of the {self.replicas()} replicas holds all of the state. To "
                "spread it, train on a parameter server, or use Keras' JAX backend with "
                "`keras.distribution`. Received: shard_state=True"
            )

    def check_placement(self, variable: Variable) -> None:
        if not self.strategy.extended.variable_created_in_scope(_native(variable)):
            raise ValueError(
                f"Variable '{variable.name}' and the optimizer belong to different "
                "distribution strategies. Create both inside the same `strategy.scope()`."
            )

    def initialize(self, variable: Variable, value: TensorLike) -> None:
        for local in _copies(variable):
            moved = sent(value, local.device) if isinstance(value, np.ndarray) else value
            local.assign(_cast(moved, variable.dtype), read_value=False)

    def peek(self, variable: Variable) -> np.ndarray:
        with tf.init_scope():
            return np.asarray(self._local(variable).numpy())

    def key(self, variable: Variable) -> Hashable:
        return id(_native(variable))

    def is_variable(self, value: object) -> bool:
        return isinstance(value, keras.Variable | tf.Variable)

    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    def as_gradient(self, gradient: Any, dtype: str) -> Tensor | Rows:
        if isinstance(gradient, tf.IndexedSlices):
            return Rows(*map(tf.convert_to_tensor, (gradient.indices, gradient.values)))
        if isinstance(gradient, tf.Tensor):
            return gradient
        return tf.convert_to_tensor(super().as_gradient(gradient, dtype))

    def laid_out_like(self, gradient: Tensor | Rows, variable: Variable) -> Tensor | Rows:
        if isinstance(gradient, Rows):
            values = _with_shape(gradient.values, (None, *variable.shape[1:]))
            return Rows(_with_shape(gradient.indices, (None,)), values)
        return _with_shape(gradient, variable.shape)

    def can_scatter(self, variable: Variable) -> bool:
        # To be deterministic on a GPU, XLA may write one row after another.
        return self.is_on_cpu(variable) or not compat.is_op_determinism_enabled()

    def merged(self, rows: Rows, variable: Variable) -> Rows:
        with self._on_host_of(variable):
            ids = sparse.distinct(rows.indices, variable.shape[0])
        return Rows(ids.rows, tf.math.unsorted_segment_sum(rows.values, ids.places, ids.length))

    def _on_host_of(self, variable: Variable) -> Context:
        """Where ids are examined. A GPU would send the host each size and verdict on its own."""
        return cast(Context, tf.device("" if self.is_on_cpu(variable) else "/device:CPU:0"))

    def _checks(self, gradients: Sequence[Gradient], variables: Sequence[Variable]) -> list[Any]:
        """The operations that check what is known only when the function runs."""
        checks = []
        for gradient, variable in zip(gradients, variables, strict=True):
            if isinstance(gradient, Rows):
                with self.on_device_of(variable), self._on_host_of(variable):
                    checks.append(sparse.check_range(gradient.indices, variable))
            elif self.is_traced(gradient) and cast(tf.Tensor, gradient).op.type == "EnsureShape":
                checks.append(gradient)
        return checks

    def is_traced(self, value: object) -> bool:
        return bool(tf.is_symbolic_tensor(value))

    def is_tracing(self, variable: Variable) -> bool:
        return not tf.executing_eagerly()

    def on_each_copy(
        self,
        update: Callable[[Runtime, Sequence[Gradient]], None],
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
    ) -> None:
        def across_replicas(strategy: tf.distribute.Strategy, gradients: list[Gradient]) -> None:
            for replica in range(len(_copies(variables[0]))):
                runtime = copy.copy(self)
                runtime.replica = replica
                local = tf.nest.map_structure(runtime._local, gradients)
                with (
                    # `enable_check_numerics` would add operations that XLA cannot compile, and
                    # take the rule's own infinities for faults. It still sees all gradients.
                    compat.without_op_callbacks(),
                    runtime.on_device_of(variables[0]),
                    # Nothing may change before the gradients have passed their checks.
                    tf.control_dependencies(runtime._checks(local, variables)),
                ):
                    update(runtime, local)

        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            summed = self._summed(gradients, variables)
            tf.distribute.get_replica_context().merge_call(across_replicas, args=(summed,))
        else:
            across_replicas(self.strategy, list(gradients))

    def _summed(
        self, gradients: Sequence[Gradient], variables: Sequence[Variable]
    ) -> list[Gradient]:
        if self.replicas() == 1:
            return list(gradients)
        terms, joined = zip(*map(_joined_over_replicas, gradients, variables), strict=True)
        return [
            other if total is None else self.as_gradient(total, total.dtype.name)
            for total, other in zip(sum_over_replicas(terms), joined, strict=True)
        ]

    def on_device_of(self, variable: Variable) -> Context:
        return cast(Context, tf.device(self._local(variable).device))

    def read(self, variable: Variable) -> Tensor:
        return tf.convert_to_tensor(self._local(variable))

    def write(self, variable: Variable, value: Tensor) -> Any:
        return self._local(variable).assign(value, read_value=False)

    def add(self, variable: Variable, value: Tensor | int) -> Any:
        return self._local(variable).assign_add(value, read_value=False)

    def read_all(self, variables: Sequence[Variable]) -> list[Tensor]:
        return _in_turn(self.read, variables)

    def write_all(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        _in_turn(self.write, variables, values)

    def add_all(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        _in_turn(self.add, variables, values)

    def is_on_cpu(self, variable: Variable) -> bool:
        return bool(tf.DeviceSpec.from_string(self._local(variable).device).device_type == "CPU")

    def compiles_by_default(self, variable: Variable) -> bool:
        is_native = self.is_on_cpu(variable) or not _has_plugin_gpu()
        return is_native and bool(tf.test.is_built_with_xla())

    def tiling(self, variable: Variable, workload: Workload, jit: bool) -> Tiling:
        if not (jit and self.is_on_cpu(variable)):
            return at_once
        # How many cores this variable must keep busy, if none is to wait for it.
        cores = workload.share * (threads := _threads())
        if not workload.is_quantized:
            return at_once if cores > CORES_THAT_TILES_REPLACE else tilings.in_tiles
        # Shared tiles take more passes, which matter less where there is more to compute.
        pays = cores > (1.5 if workload.has_8_bits else 2)
        return tilings.in_shared_tiles(threads) if pays else tilings.in_tiles

    def row_tiling(self, variable: Variable, jit: bool) -> Tiling:
        pays = jit and self.is_on_cpu(variable) and compat.CAN_BE_ONE_KERNEL
        return tilings.row_by_row if pays else tilings.gathered_rows

    def run(
        self, kernel: Callable[..., Record], record: Record, *args: Any, jit: bool, flat: bool
    ) -> Record:
        if not jit:
            return super().run(kernel, record, *args, jit=False, flat=flat)
        specs = map_record(
            lambda x: tf.TensorSpec(x.shape, x.dtype) if self.is_variable(x) else None, record
        )
        handles = map_record(lambda x: self._local(x).handle if self.is_variable(x) else x, record)
        return _in_place(kernel, specs)(handles, *args)

    def when(
        self,
        condition: Tensor,
        action: Callable[[], None],
        variables: Sequence[Variable],
        is_nested: bool,
    ) -> None:
        if not compat.is_tracing_for_xla():
            tf.cond(condition, action, lambda: None)
            return

        def turn(_: Tensor) -> list[Tensor]:
            action()
            return [tf.constant(False)]

        # A loop of one turn or none. XLA's conditional would copy the state when it does nothing.
        tf.while_loop(tf.identity, turn, [condition])

    def require(self, condition: Tensor, message: str, value: Tensor) -> Tensor | None:
        if tf.executing_eagerly():
            tf.Assert(condition, [message, value])
            return None
        # XLA drops assertions, so the caller needs its mask all the same.
        with tf.control_dependencies([tf.Assert(condition, [message, value])]):
            return tf.identity(condition)

    def _local(self, value: Any) -> Any:
        copies = _copies(value)
        return copies[self.replica % len(copies)]
