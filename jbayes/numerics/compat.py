"""All that depends on JAX's version or its internals. Nothing here starts a backend at import.

Where an internal has gone, the caller takes a slower path that needs none.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

Equation: TypeAlias = core.JaxprEqn
Jaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr
JAXPRS = (core.Jaxpr, core.ClosedJaxpr)
# Elementwise, but with batching rules of their own.
_PLAIN = ("add_any", "clamp", "convert_element_type", "select_n", "stop_gradient")
# XLA's default command buffers leave out loops, so the host reads every condition from the card.
GPU_LOOP_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE"
}
CPU_OPTIONS = {
    # XLA otherwise leaves half of an AVX-512 register unused.
    "xla_cpu_prefer_vector_width": 512,
    # Each core has chains of its own, so sharing out one operation only adds waiting.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,
}


def enable_x64(enabled: bool) -> Any:
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(enabled)  # JAX 0.7


def sharding_on(device: jax.Device) -> jax.sharding.Sharding:
    newer = getattr(jax.sharding, "make_single_device_sharding", None)  # JAX 0.12
    return (newer or jax.sharding.SingleDeviceSharding)(device)


def backends_have_started() -> bool:
    try:
        from jax._src.xla_bridge import backends_are_initialized
    except ImportError:
        return True
    return bool(backends_are_initialized())


def compile_tuned(lowered: jax.stages.Lowered, device: jax.Device) -> jax.stages.Compiled:
    """Compile with the options that suit the device, or without if XLA no longer knows them."""
    options: dict[str, Any] = CPU_OPTIONS if device.platform == "cpu" else {}
    if device.platform == "gpu" and keeps_loops_on_device(device):
        options = GPU_LOOP_OPTIONS
    try:
        return lowered.compile(options or None)
    except jax.errors.JaxRuntimeError as error:
        if "option" not in str(error):
            raise
        return lowered.compile()


@functools.cache
def keeps_loops_on_device(device: jax.Device) -> bool:
    """Whether this card and driver run a loop inside a command buffer, and get the right answer."""

    def powers(matrix: Any, count: Any) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, x: x @ matrix + x.sum(0), matrix)

    def agree() -> bool:
        ones = jax.device_put(np.ones((8, 8), np.float32), device)
        program = jax.jit(powers, compiler_options=GPU_LOOP_OPTIONS)
        return bool((np.asarray(program(ones, np.int32(2))) == 256).all())

    return succeeds(agree)


def succeeds(trial: Callable[[], bool]) -> bool:
    """Try a feature of a device. A thread of its own keeps it out of any trace that is under way."""
    with ThreadPoolExecutor(1) as thread:
        tried = thread.submit(trial)
        return tried.exception() is None and tried.result()


def triton_options() -> dict[str, Any]:
    """Arguments of `pallas_call` that choose Triton, which is not the default in every version."""
    from jax.experimental.pallas import triton

    return {"compiler_params": triton.CompilerParams(num_warps=1)}


def jaxpr_of(equation: Equation, variables: Sequence[Any] | None = None) -> Any:
    """One equation alone. It takes `variables`, or else a value for each of its inputs."""
    if variables is None:
        variables = [core.Var(v.aval) for v in equation.invars]
        equation = equation.replace(invars=variables)
    source = jax.api_util.debug_info("equation", lambda: None, (), {})
    source = source._replace(arg_names=None, result_paths=None)
    outputs = [core.Var(v.aval) for v in equation.outvars]
    alone = [equation.replace(outvars=outputs)]
    return core.Jaxpr([], variables, outputs, alone, equation.effects, source)


def inputs_needed(jaxpr: Jaxpr, wanted: Sequence[bool]) -> list[bool]:
    from jax.interpreters.partial_eval import dce_jaxpr

    return dce_jaxpr(jaxpr, wanted)[1]


def evaluate_jaxpr(jaxpr: Jaxpr, constants: Sequence[Any], *values: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, constants, *values)


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def outside_any_trace() -> Any:
    """A context, or a decorator, in which JAX computes at once though a caller is tracing."""
    return jax.core.eval_context()


def is_literal(atom: Any) -> bool:
    return hasattr(atom, "val")


def is_elementwise(equation: Equation) -> bool:
    """Each version has new special functions, so they are told by the rule that JAX batches them by."""
    from jax.interpreters import batching

    rules = getattr(batching, "primitive_batchers", None)  # a dict in JAX 0.7
    rules = rules if isinstance(rules, dict) else getattr(batching, "fancy_primitive_batchers", {})
    rule = rules.get(equation.primitive)
    name = getattr(getattr(rule, "func", None), "__name__", "")
    if not (
        name in ("vectorized_batcher", "broadcast_batcher") or equation.primitive.name in _PLAIN
    ):
        return False
    return len({v.aval.ndim for v in (*equation.invars, *equation.outvars)} - {0}) <= 1


def called_jaxpr(equation: Equation) -> Any:
    """The body of a call to a jitted function or one with a derivative rule; otherwise None."""
    field = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
    name = equation.primitive.name
    return equation.params[field[name]] if name in field else None


def inner_jaxprs(equation: Equation) -> list[Any]:
    """The bodies of a call, a loop or a branch."""
    values = [x for p in equation.params.values() for x in (p if type(p) is tuple else (p,))]
    return [getattr(x, "jaxpr", x) for x in values if hasattr(x, "eqns")]


def carried(loop: Equation, body: Any) -> list[int]:
    """Which operands a loop carries. What it scans or stacks has one more axis outside it."""
    count = sum(a.aval.ndim == b.aval.ndim for a, b in zip(loop.outvars, body.outvars, strict=True))
    pairs = zip(loop.invars[::-1], body.invars[::-1], strict=False)
    end = len(loop.invars) - sum(a.aval.ndim != b.aval.ndim for a, b in pairs)
    return list(range(end - count, end))


def with_inner_jaxprs(equation: Equation, change: Callable[[Any], Any]) -> Any:
    """The equation with `change` applied to each body; itself, if that changes none."""

    def changed(value: Any) -> Any:
        if type(value) is tuple:
            new = tuple(map(changed, value))
            return value if all(a is b for a, b in zip(new, value, strict=True)) else new
        if not hasattr(value, "eqns"):
            return value
        body = getattr(value, "jaxpr", value)
        if (new := change(body)) is body:
            return value
        return new if body is value else value.replace(jaxpr=new)

    params = {name: changed(value) for name, value in equation.params.items()}
    same = all(params[name] is value for name, value in equation.params.items())
    return equation if same else equation.replace(params=params)
