"""What can be shown of other devices without one, from TensorFlow's list of its kernels."""

import functools
import platform

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, variables
from keras.optimizers.schedules import CosineDecay
from tensorflow.python.framework import kernels

from tf_generic_adam import GenericAdam
from tf_generic_adam._compat import tensorflow as compat
from tf_generic_adam.schedules import GeometricBeta, InversePowerDecay, PowerBeta

SHAPES = [(2**16, 2), (2**15,), (5, 3), (3,)]
OPTIONS = [
    {},
    dict(amsgrad=True, nesterov=True, maximize=True, initial_accumulator_value=0.1),
    dict(learning_rate=InversePowerDecay(0.1, 0.5, 9, 9), beta_2=PowerBeta(), weight_decay=0.1),
    dict(beta_1=GeometricBeta(0.9, 0.9), beta_2=CosineDecay(0.9, 9), bias_correction=False),
    dict(clipnorm=1.0, learning_rate_multipliers={"w0": 0.5}),
    dict(global_clipnorm=1.0, skip_nonfinite=True, lazy=True),
    dict(clipvalue=1.0, loss_scale_factor=8.0, state_dtype="float64"),
    dict(gradient_accumulation_steps=2, lazy=True, use_ema=True, ema_overwrite_frequency=2),
    dict(state_dtype="bfloat16", amsgrad=True),
    dict(state_dtype="int8"),
]
# They are lowered or inlined before placement, or run on the host by design.
NEED_NO_KERNEL = {"Placeholder", "Assert", "StatelessIf", "If", "StatefulPartitionedCall"}
NEED_NO_KERNEL |= {"PartitionedCall", "NoOp"}


def trace(options):
    weights = variables([np.zeros(shape) for shape in SHAPES])
    optimizer = GenericAdam(**options)
    optimizer.build(weights)

    def step(rows, values, *dense):
        optimizer.apply([tf.IndexedSlices(values, rows), *dense], weights)

    specs = [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 2])]
    specs += map(tf.TensorSpec, SHAPES[1:])
    graph = tf.function(step).get_concrete_function(*specs).graph.as_graph_def()
    return optimizer, graph


def operations(graph):
    """Each operation, and whether XLA compiles it."""
    functions = {function.signature.name: function for function in graph.library.function}

    def walk(nodes, compiled):
        for node in nodes:
            yield node, compiled
            for name in (attr.func.name for attr in node.attr.values() if attr.func.name):
                function = functions[name]
                yield from walk(function.node_def, compiled or function.attr["_XlaMustCompile"].b)

    return list(walk(graph.node, False))


@functools.cache
def kernels_of(op):
    return kernels.get_registered_kernels_for_op(op).kernel


def kernel_for(node, devices):
    def fits(kernel):
        return kernel.device_type in devices and all(
            node.attr[rule.name].type in rule.allowed_values.list.type
            for rule in kernel.constraint
            if node.attr[rule.name].HasField("type")
        )

    return next(filter(fits, kernels_of(node.op)), None)


def in_host_memory(op, arguments):
    """For each of an operation's inputs or outputs, whether a GPU's host would hold it."""
    kernel, flags = kernel_for(op.node_def, ("GPU",)) or kernel_for(op.node_def, ("DEFAULT",)), []
    for argument in arguments:
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
        if op.device.endswith("CPU:0") or op.type in ("Assert", "If", "StatelessIf"):
            flags += [True] * count
        else:
            flags += [kernel is not None and argument.name in kernel.host_memory_arg] * count
    return flags


def copies_to_the_host(graph):
    """The tensors that the host would wait for, if CPU:1 were a GPU."""
    on_gpu = {
        tensor.name
        for op in graph.get_operations()
        for tensor, on_host in zip(op.outputs, in_host_memory(op, op.op_def.output_arg))
        if not on_host and tensor.dtype != tf.resource and op.type != "Const"
    }
    return {
        tensor.name
        for op in graph.get_operations()
        for tensor, on_host in zip(op.inputs, in_host_memory(op, op.op_def.input_arg))
        if on_host and tensor.name in on_gpu
    }


needs_gpu_kernels = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this TensorFlow lists no GPU kernels"
)


@needs_gpu_kernels
@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
@pytest.mark.parametrize("options", [{}, OPTIONS[5], OPTIONS[9]], ids=",".join)
def test_the_host_waits_for_a_tables_ids_alone(options, dtype, as_on_a_gpu):
    with tf.device("/cpu:1"):
        weights, optimizer = variables(map(np.zeros, SHAPES[:1])), GenericAdam(**options)
        optimizer.build(weights)

    def step(ids, values):
        optimizer.apply([tf.IndexedSlices(values, ids)], weights)

    specs = tf.TensorSpec([None], dtype), tf.TensorSpec([None, 2])
    assert copies_to_the_host(tf.function(step).get_concrete_function(*specs).graph) == {"ids:0"}


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_deterministic_gpu_gets_no_scatter_from_xla(is_deterministic, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(compat, "is_op_determinism_enabled", lambda: is_deterministic)
    _, graph = trace(OPTIONS[5])
    compiled = " ".join(node.op for node, is_compiled in operations(graph) if is_compiled)
    assert ("Scatter" in compiled or "Segment" in compiled) != is_deterministic


@needs_gpu_kernels
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: ",".join(options))
def test_every_operation_and_variable_can_live_on_a_gpu(options, as_on_a_gpu):
    tf.function(lambda: tf.ones(()) + 1, jit_compile=True)()  # Registers XLA's kernels.
    optimizer, graph = trace(options)
    missing = {
        (node.op, str({key: tf.as_dtype(a.type).name for key, a in node.attr.items() if a.type}))
        for node, compiled in operations(graph)
        if node.op not in NEED_NO_KERNEL
        and node.attr["dtype"].type != tf.string  # The text of an `Assert`.
        and not kernel_for(node, ("XLA_GPU_JIT",) if compiled else ("GPU", "DEFAULT"))
    }
    assert not missing
    # An int32 variable would live on the host, out of reach of the model's XLA function.
    assert "int32" not in {variable.dtype for variable in optimizer.variables}


@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm", "skip_nonfinite"])
def test_clipping_and_skipping_have_no_branch_for_the_host_to_decide(option, as_on_a_gpu):
    weights, optimizer = variables(map(np.zeros, SHAPES)), GenericAdam(**{option: 1})
    step = tf.function(lambda *gradients: optimizer.apply(gradients, weights))
    graph = step.get_concrete_function(*map(tf.TensorSpec, SHAPES)).graph.as_graph_def()
    names = {node.op.removeprefix("Stateless") for node, _ in operations(graph)}
    assert "Sqrt" in names and not names & {"If", "Case", "While"}


@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm"])
@pytest.mark.parametrize("size", [10.0, 1e25])
def test_norms_without_a_branch_survive_overflow(option, size, as_on_a_gpu):
    weights, optimizer = variables(map(np.zeros, SHAPES)), GenericAdam(beta_1=0.0, **{option: 1})
    optimizer.apply([tf.fill(shape, size) for shape in SHAPES], weights)
    # With β = 0, m is the clipped gradient.
    squares = [np.sum(np.float64(optimizer.moments(x)[0]) ** 2) for x in weights]
    np.testing.assert_allclose(squares if option == "clipnorm" else sum(squares), 1, rtol=1e-5)


def test_a_gpu_without_xla_and_float64(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [kind])
    _, graph = trace(OPTIONS[2] | OPTIONS[5])
    for node, compiled in operations(graph):
        assert not compiled and tf.float64 not in [a.type for a in node.attr.values() if a.type]
    weights = variables([np.zeros(3)])
    GenericAdam(0.1).apply([tf.ones(3)], weights)
    assert_close(weights, [np.full(3, -0.1)])


def test_a_tpu_strategy_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(tf.distribute, "TPUStrategy", type(tf.distribute.get_strategy()))
    with pytest.raises(ValueError, match="TPUStrategy"):
        GenericAdam()


def test_a_saved_model_of_a_training_step(tmp_path):
    module = tf.Module()
    module.x, module.optimizer = keras.Variable(np.zeros(2**15, "float32")), GenericAdam(0.1)
    module.optimizer.build([module.x])
    module.step = tf.function(lambda g: module.optimizer.apply([g], [module.x]))
    module.step(tf.ones(2**15))
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.step(tf.ones(2**15))
    assert_close([loaded.x], [np.full(2**15, -0.2)])
