"""What an update would cost on an H100, counted from XLA's GPU compiler. It needs no GPU.

An update is bound by memory, so the bytes that its kernels read and write stand in for its time.
`make test-gpu-bytes` and `make bench-gpu-bytes` install the compiler. It runs on Keras' TensorFlow
and JAX backends, and relies on private names of the JAX release that those targets pin.
"""

import collections
import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import keras
import numpy as np
from jax._src import compiler, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax._src.lib.mlir import ir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.timing import Row
from tf_generic_adam import GenericAdam
from tf_generic_adam._backend import BackendRuntime

H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 } runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
}"""
# An embedding, and the large and some small variables of a block of GPT-2.
SHAPES = [(8191, 768), (768,), (768, 2304), (2304,), (768, 3072), (3072,), (3072, 768), (768,)]
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
_COLLECTIVES = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"


class Program(NamedTuple):
    """A compiled program: its HLO, and the bytes that it needs beside its arguments."""

    text: str
    scratch: int
    # Arguments, results and scratch together.
    peak: int

    @classmethod
    def of(cls, text: str, memory: Any) -> "Program":
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        peak = memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
        return cls(text, memory.temp_size_in_bytes, peak)

    def collectives(self) -> collections.Counter[str]:
        return collections.Counter(re.findall(rf" ({_COLLECTIVES})(?:-start)?\(", self.text))


class Cost(NamedTuple):
    """Bytes for each weight. `least` and `most` differ where the update branches."""

    least: float
    most: float
    scratch: float
    # The conditionals and loops, at each of which the GPU waits for the host.
    branches: int

    def __str__(self) -> str:
        moved = f"{self.most:g}" if self.least == self.most else f"{self.least:g}–{self.most:g}"
        return moved + (f" + {self.scratch:g}" if self.scratch else "")


@functools.cache
def gpus(count: int) -> list[Any]:
    """Devices that can be compiled for, but not run on."""
    jax.devices()  # Registers the plugin.
    make = xla_bridge._topology_factories["cuda"]
    return make("", target_config=H100, topology=f"1x1x{count}")._make_compile_only_devices()


def as_on_a_gpu() -> contextlib.AbstractContextManager[object]:
    """Has the optimizer take a GPU's paths, though its variables are on the CPU."""
    return mock.patch.object(BackendRuntime, "is_on_cpu", return_value=False)


def cost(optimizer: keras.Optimizer, dtype: str = "float32") -> Cost:
    """The cost of one call of `apply` inside a compiled step, for weights of `SHAPES`."""
    weights = [keras.Variable("zeros", shape, dtype) for shape in SHAPES]
    optimizer.build(weights)
    if keras.backend.backend() == "jax":
        state, values = ([v.value for v in each] for each in (optimizer.variables, weights))
        # The results come in the order of the donated arguments, so that each keeps its buffer.
        program = compile_jax(
            lambda s, w, g: optimizer.stateless_apply(s, g, w)[::-1], (state, values, values), 2
        )
    else:
        gradients = [keras.ops.zeros(shape, dtype) for shape in SHAPES]
        program = compile_tensorflow(lambda g: optimizer.apply(g, weights), gradients)
    return cost_of(program)


def cost_of(program: Program) -> Cost:
    text = program.text
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\n(.*?)^}", text, re.M | re.S))
    least, most = _bytes_moved(re.findall(r"^ENTRY (\S+)", text, re.M)[0], bodies)
    values = sum(map(math.prod, SHAPES))
    branches = len(re.findall(r" (?:conditional|while)\(", text))
    return Cost(*(round(n / values, 1) for n in (least, most, program.scratch)), branches)


def compile_jax(
    function: Callable[..., Any], arguments: Sequence[Any], donated: int, mesh: Mesh | None = None
) -> Program:
    """Donates the first arguments. With a `mesh` of CPUs, GPUs take their places."""
    shape, axes = (mesh.devices.shape, mesh.axis_names) if mesh else ((1,), ("one",))
    on_gpus = Mesh(np.reshape(gpus(math.prod(shape)), shape), axes)

    def spec(x: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(on_gpus, getattr(x.sharding, "spec", PartitionSpec()))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    with as_on_a_gpu():
        step = jax.jit(function, donate_argnums=range(donated))
        compiled = step.lower(*jax.tree.map(spec, arguments)).compile()
    return Program.of(compiled.as_text(), compiled.memory_analysis())


def compile_tensorflow(function: Callable[..., Any], *arguments: Any) -> Program:
    import tensorflow as tf

    with as_on_a_gpu():
        step = tf.function(function, jit_compile=True)
        hlo = step.experimental_get_compiler_ir(*arguments)("hlo_serialized")
    context, device = mlir.make_ir_context(), gpus(1)[0]
    module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo), context)
    # TensorFlow ends in copies that XLA drops, and that StableHLO cannot express.
    text = module.operation.get_asm(print_generic_op_form=True)
    module = ir.Module.parse(text.replace('"mhlo.copy"', '"stablehlo.reshape"'), context)
    options = compiler.get_compile_options(1, 1)
    compiled = device.client.compile(module, _jax.DeviceList((device,)), options)
    return Program.of(compiled.hlo_modules()[0].to_string(), compiled.get_compiled_memory_stats())


def _bytes_moved(name: str, bodies: dict[str, str]) -> tuple[int, int]:
    """The operands and results of a computation's kernels, on its cheapest and dearest path."""
    sizes: dict[str, int] = {}
    least = most = 0
    instructions = re.findall(r"(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", bodies[name])
    for result, kind, operation, operands, rest in instructions:
        sizes[result] = sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            for bits, shape in re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", kind)
        )
        if operation in ("conditional", "while"):
            # Our loops make one turn or none.
            called = [each for each in re.findall(r"%[\w.-]+", rest) if each in bodies]
            lows, highs = zip(*(_bytes_moved(each, bodies) for each in called), strict=True)
            least, most = least + min(lows), most + max(highs)
        elif operation not in _FREE:
            moved = sizes[result] + sum(map(sizes.get, set(re.findall(r"%[\w.-]+", operands))))
            least, most = least + moved, most + moved
    return least, most


def _optax(options: dict[str, Any]) -> str:
    import optax

    chain = [optax.adam(1e-3)]
    if bound := options.get("global_clipnorm"):
        chain.insert(0, optax.clip_by_global_norm(bound))
    elif calls := options.get("gradient_accumulation_steps"):
        chain = [optax.MultiSteps(chain[0], calls)]
    elif options:
        return ""
    adam, weights = optax.chain(*chain), [jax.numpy.zeros(shape) for shape in SHAPES]

    def step(state: Any, weights: Any, gradients: Any) -> Any:
        updates, state = adam.update(gradients, state)
        return state, optax.apply_updates(weights, updates)

    return str(cost_of(compile_jax(step, (adam.init(weights), weights, weights), 2)))


def table() -> Iterator[Row]:
    accumulation, clipping = {"gradient_accumulation_steps": 4}, {"global_clipnorm": 1.0}
    cases: list[tuple[dict[str, Any], str, bool]] = [
        *(({"state_dtype": x} if x else {}, "float32", False) for x in (None, "bfloat16", "int8")),
        ({}, "bfloat16", False),
        ({"state_dtype": "int8"}, "bfloat16", False),
        (clipping, "float32", False),
        ({"use_ema": True}, "float32", False),
        (accumulation, "float32", False),
        ({}, "float32", True),
        ({"state_dtype": "int8"}, "float32", True),
        (accumulation, "float32", True),
        (accumulation | clipping | {"use_ema": True}, "float32", True),
    ]
    for options, dtype, is_scaled in cases:
        wrap = keras.optimizers.LossScaleOptimizer if is_scaled else lambda inner: inner
        words = [f"`{name}={value!r}`" for name, value in options.items()]
        words += [f"{dtype} weights"] * (dtype != "float32") + ["loss scaling"] * is_scaled
        shared = {name: value for name, value in options.items() if name != "state_dtype"}
        row = {"Update": ", ".join(words) or "Plain"}
        row["Ours"] = str(cost(wrap(GenericAdam(**options)), dtype))
        row["Stock"] = str(cost(wrap(keras.optimizers.Adam(**shared)), dtype))
        if keras.backend.backend() == "jax":
            row["Optax"] = _optax(options) if dtype == "float32" and not is_scaled else ""
        yield row
