"""The jobs of `make gpu-check`, most valuable first, and their headline figures."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.gpu import tests_job
from benchmarks.gpu.jobs import Job, Results
from benchmarks.gpu.kernel_list import SWEEPS, is_triton
from benchmarks.gpu.machine import Machine
from benchmarks.step_sizes import SIZES

_REHEARSAL_SECONDS = 600
_SHOWN_KERNELS = 4  # Of a profile.
_ATTENTION = ("kernels/attention_*",)
_SMALL_HEADS = ("kernels/attention_*/64x64",)
_MOE, _MAMBA, _FP8, _PAGED = (("kernels/" + name + "_*",) for name in ("moe", "mamba", "fp8", "paged"))
_FP8 += ("kernels/cast_fp8",)
_DELTANET = ("kernels/deltanet_*",)
_FUSIONS = ("kernels/norm_*", "kernels/loss_*")
_ALL_FUSIONS = (*_FUSIONS, "kernels/qknorm_*", "kernels/*_hidden_gradients")
_ALL_MOE = (*_MOE, "kernels/ampere_*")
_FLASH2 = ("kernels/flash2_forward/*", "kernels/flash2_*_gradients/*")
_NEEDS_OF_TESTS = {
    "attention": _ATTENTION,
    "attention_ampere": _FLASH2,
    "moe": _ALL_MOE,
    "mamba": (*_MAMBA, "kernels/ssd_*"),
    "deltanet": (*_DELTANET, "kernels/delta2_*"),
    "fp8": _FP8,
    "paged": _PAGED,
    "paged_ampere": ("kernels/flash2_paged/*",),
    "fusions": _ALL_FUSIONS,
}


def jobs(here: Machine, tests: Sequence[str]) -> list[Job]:
    found = [*_kernels(here), *_training(), *_steps(here), *_benchmarks(here), *map(_test, tests)]
    return found if here.gpu else [dataclasses.replace(job, seconds=_REHEARSAL_SECONDS) for job in found]


def kernel_job(name: str, kernel: str, parameters: dict[str, Any] | None = None) -> Job:
    arguments = {"name": kernel, "parameters": parameters}
    environment = {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}  # The reference needs no speed.
    gpu = "ampere" if is_triton(kernel) else "hopper"
    return Job(name, "benchmarks.gpu.kernel_jobs:pallas", arguments, gib=5, gpu=gpu, environment=environment)


def _kernels(here: Machine) -> Iterator[Job]:
    """A rehearsal takes each kernel at only one of its sizes."""
    seen = set()
    for name in SWEEPS:
        if here.gpu or name.partition("/")[0] not in seen:
            seen.add(name.partition("/")[0])
            yield kernel_job(f"kernels/{name}", name)
    for name, backend, packed in (
        ("cudnn", "cudnn", False),
        ("cudnn_mask", "cudnn", True),
        ("cudnn_packed", "cudnn_packed", True),
    ):
        yield Job(
            f"kernels/{name}", "benchmarks.gpu.kernel_jobs:cudnn", {"backend": backend, "packed": packed}, gpu="real"
        )


def _training() -> Iterator[Job]:
    """The default job needs no kernel to have passed: `auto` must get by without a bad one."""
    function = "benchmarks.gpu.learning:against_the_cpu"
    yield Job("train/default", function, seconds=300, gib=3)
    pallas = {"settings": ["kernels.attention=pallas"]}
    yield Job("train/pallas", function, pallas, seconds=240, gib=3, gpu="hopper", needs=_SMALL_HEADS)


def step_job(here: Machine, name: str, function: str, peak_gib: float, **arguments: Any) -> Job:
    """With its kernels named, since other jobs would disturb the trials of `auto`."""
    fused = "pallas" if here.gpu else "xla"
    attention = "pallas" if here.capability == 9 else "cudnn"
    kernels = {"kernels.attention": attention, "kernels.norm": fused, "kernels.loss": fused}
    if here.capability == 9:  # Elsewhere it is not known to be faster, and is left to its trial.
        kernels["kernels.mlp"] = "pallas"
    return Job(
        name,
        function,
        {"kernels": kernels, **arguments},
        seconds=360,
        gib=5,
        peak_gib=peak_gib,
        gpu="ampere",
        benchmark=True,
        needs=(*_SMALL_HEADS, *_FUSIONS, "kernels/moe_hidden_gradients") if attention == "pallas" else _FUSIONS,
        fallback={"kernels": {"kernels.attention": "cudnn", "kernels.norm": "xla", "kernels.loss": "xla"}},
    )


def _steps(here: Machine) -> Iterator[Job]:
    for name, preset, packed in (
        ("llama", "llama3.2-1b", False),
        ("gpt2", "gpt2-124m", False),
        ("llama-packed", "llama3.2-1b", True),
    ):
        job = step_job(
            here,
            f"steps/{name}",
            "benchmarks.gpu_step:against_pytorch",
            SIZES[preset].gib,
            preset=preset,
            packed=packed,
        )
        yield dataclasses.replace(job, modules=("torch",))


def _benchmarks(here: Machine) -> Iterator[Job]:
    def job(
        name: str, function: str, gib: float, needs: tuple[str, ...], toy: dict, real: dict | None = None, **more: Any
    ) -> Job:
        options: dict[str, Any] = {"seconds": 240, "gpu": "hopper", "benchmark": True} | more
        return Job(
            f"benchmarks/{name}",
            f"benchmarks.{function}",
            (real or {}) if here.gpu else toy,
            gib=gib,
            needs=needs,
            **options,
        )

    toy = {"batch": 1, "length": 256, "heads": 1, "groups": 1, "key_size": 64, "value_size": 64}
    yield job(
        "attention", "attention:against_cudnn", 12, ("kernels/attention_*/128x128",) if here.gpu else _SMALL_HEADS, toy
    )
    if here.gpu:
        small_heads = {"batch": 4, "length": 4096, "key_size": 64, "value_size": 64}
        yield job("attention-64", "attention:against_cudnn", 8, _SMALL_HEADS, toy, small_heads)
    toy = {"experts": 2, "width": 128, "hidden": 128}
    yield job("grouped-matmul", "experts:grouped_matmul", 6, _MOE, toy | {"rows": 128}, modules=("torch",))
    yield job("moe-layer", "experts:layer", 28, _MOE, toy | {"top_k": 2, "tokens": 64}, modules=("torch",))
    yield job("scan", "mamba:against_xla", 6, _MAMBA, {"length": 128, "heads": 1, "groups": 1, "state": 64})
    toy = {"length": 64, "heads": 1, "groups": 1, "key_size": 64, "value_size": 64}
    yield job("deltanet", "deltanet:against_xla", 8, _DELTANET, toy)
    toy = {"preset": "tiny", "length": 16, "steps": 4, "slots": 2, "model": {"layers": 1, "vocab_size": 257}}
    yield job("decode", "generation:against_memory", 14, (*_PAGED, *_SMALL_HEADS), toy, gpu="ampere")

    recipes = ["current", "delayed", "blockwise"][: 3 if here.capability == 9 else 2 if here.gpu else 1]
    fp8 = step_job(
        here,
        "benchmarks/llama-fp8",
        "benchmarks.gpu_step:fp8_against_bfloat16",
        SIZES["llama3.2-1b"].gib,
        recipes=recipes,
    )
    presets = ["demo-long", "gpt2-124m"][: 2 if here.gpu else 1]
    graphs = step_job(here, "benchmarks/cuda-graphs", "benchmarks.gpu_step:cuda_graphs", 0, presets=presets)
    yield dataclasses.replace(graphs, gib=12)
    yield dataclasses.replace(fp8, gpu="fp8", gib=6, seconds=420)


def _test(test: str) -> Job:
    """A test waits for the kernels of its file, and one of whole steps for all that training uses."""
    subject = re.findall(r"test_(\w+)\.py|$", test)[0]
    needs = _NEEDS_OF_TESTS.get(subject, (*_ATTENTION, *_ALL_MOE, *_MAMBA, *_DELTANET, *_FP8, *_ALL_FUSIONS))
    name = f"tests/{test.removeprefix(tests_job.FOLDER).replace('.py::', '/').replace('test_', '', 2) or 'all'}"
    function = "benchmarks.gpu.tests_job:run"
    environment = tests_job.ENVIRONMENT
    return Job(name, function, {"test": test}, seconds=240, gib=2.5, gpu="real", needs=needs, environment=environment)


def figures(chosen: Sequence[Job], results: Results, *, real: bool) -> list[str]:
    """The training runs, then each ratio against a peer, then the kernels' own rates. A rehearsal meets no target."""
    lines = []
    rates = []
    for job in chosen:
        for row in results[job.name].rows:
            if "validation" in row:
                ours, theirs = ([*row[side].values()][-1] for side in ("validation", "on the CPU"))
                backend = row["attention"]["backend"]
                lines.append(
                    f"{job.name}: validation loss {ours or math.nan:.4} (CPU {theirs:.4}), attention {backend}"
                )
            elif "ratio" in row:
                lines.append(_ratio(row if real else row | {"target": None}))
            elif unit := next((unit for unit in ("TFLOP/s", "GB/s") if unit in row), None):
                rates.append(f"{row['kernel']} {_number(row[unit])} {unit}" + _gate_note(row, real))
    return lines + ["; ".join(rates[n : n + 2]) for n in range(0, len(rates), 2)]


def _gate_note(row: dict[str, Any], real: bool) -> str:
    if row["faults"]:
        return " (FAILS THE GATE)"
    return " (ptxas gave no report)" if real and not row["gated"] else ""


def _number(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"


def _ratio(row: dict[str, Any]) -> str:
    details = row["details"] or {}
    if kernels := details.get("kernels"):
        shown = list(kernels.items())[:_SHOWN_KERNELS]
        return "  " + ", ".join(f"{name[:22]} {ms / row['ours']:.0%}" for name, ms in shown)
    ratio = f"{row['ratio']:.2f}x"
    ours = f"{_number(row['ours'])} {row['unit']}"
    if target := row["target"]:
        ratio += f" ({'met' if row['ratio'] >= target else 'MISSED'} {target:g}x)"
    if mfu := details.get("MFU"):
        ours += f", MFU {mfu:.0%}"
    if backend := details.get("attention"):
        ours += f", {backend}"
    return f"{ratio} {row['peer_name']} | {row['name']}: {ours}"
