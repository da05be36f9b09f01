"""The jobs that launch one kernel: first with seconds to answer, then against its reference, then for its time."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from benchmarks.gpu import gate, kernel_cases, worker
from benchmarks.gpu.kernel_list import is_triton
from benchmarks.measure import median_seconds
from mxla.cluster.devices import find_devices
from mxla.kernels.attention import backends
from mxla.kernels.attention import choice as attention_choice
from mxla.kernels.choice import worst_error
from mxla.kernels.hopper import chip_of
from mxla.kernels.target import Target

TOLERANCE = 0.01  # Relative, in the 2-norm. Rounding to bfloat16 gives about 0.004.
_LAUNCH_SECONDS = 10
_INTERPRETER_SECONDS = 40


def pallas(name: str, parameters: Mapping[str, Any] | None = None) -> Iterator[dict[str, Any]]:
    """With the committed table, or with these parameters over the source's defaults.

    Such a candidate must pass the gate, and is timed in turns with the defaults.
    """
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program has no report of ptxas.
    target = Target.of(find_devices()[0])
    chip = chip_of(target) if parameters is None else chip_of(target).with_tuning({name: parameters})
    case = kernel_cases.build(name, chip, toy=not target.gpu)
    inputs, wanted = jax.block_until_ready(case.draw())
    lowered = jax.jit(case.run).lower(*inputs)
    with gate.ptxas_reports() as reports:
        programs = [lowered.compile()]
    faults = [fault for report in reports for fault in report.faults]
    by_triton = target.gpu and is_triton(name)
    if by_triton and gate.triton_spills(lowered):
        faults.append(f"{name} spills registers")
    if faults and parameters:
        raise worker.Skipped(f"it fails the gate with this compiler ({faults[0]})")
    if any(report.would_hang for report in reports):
        raise AssertionError(faults[-1])
    if parameters:
        default = kernel_cases.build(name, chip.with_tuning({}), toy=not target.gpu)
        programs.append(jax.jit(default.run).lower(*inputs).compile())
    error, (seconds, *others) = _measured(wanted, *(functools.partial(program, *inputs) for program in programs))
    rate = {"TFLOP/s": case.flops / seconds / 1e12} if case.flops else {"GB/s": case.bytes / seconds / 1e9}
    row = {
        "kernel": name,
        "error": error,
        "seconds": seconds,
        **rate,
        "faults": faults,
        "gated": bool(reports) or by_triton,
    }
    yield row | ({"gain": others[0] / seconds} if others else {})


def cudnn(backend: str, packed: bool) -> Iterator[dict[str, Any]]:
    """Forward and backward, on documents from one token to half a row."""
    target = Target.of(find_devices()[0])
    problem = backends.AttentionShape(2, 2048, 8, 2, 128, 128, "bfloat16", packed=packed)
    if why := attention_choice.ATTENTION.unsupported_reason(backend, problem, target):
        raise worker.Skipped(why)
    inputs = attention_choice.sample(problem, mixed=True)
    attend = functools.partial(backends.attention, backend=backend, target=target)
    exact = functools.partial(backends.attention, backend="xla", target=target)
    in_float32 = [x.astype("float32") for x in inputs[:-1]]
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(functools.partial(attention_choice.with_gradients, exact))(*in_float32, inputs[-1])
    compiled = jax.jit(functools.partial(attention_choice.with_gradients, attend)).lower(*inputs).compile()
    error, (seconds,) = _measured(wanted, functools.partial(compiled, *inputs))
    yield {"kernel": backend, "error": error, "seconds": seconds}


@jax.jit
def _error(found: Any, wanted: Any) -> jax.Array:
    return worst_error(jax.tree.leaves(found), jax.tree.leaves(wanted))


def _measured(wanted: Any, launch: Callable[[], Any], *rivals: Callable[[], Any]) -> tuple[float, list[float]]:
    """The launch's error, and its time and the rivals'."""
    limit = _INTERPRETER_SECONDS if worker.rehearsing() else _LAUNCH_SECONDS
    with worker.alone(limit):
        start = time.perf_counter()
        found = jax.block_until_ready(launch())
        seconds = time.perf_counter() - start
    if not (error := float(_error(found, wanted))) < TOLERANCE:
        raise AssertionError(f"WRONG by {error:.2g} against its reference")
    if worker.rehearsing() and not rivals:  # The interpreter is slow enough once.
        return error, [seconds]
    return error, median_seconds(launch, *rivals, calls=20, rounds=7, limit=limit)
