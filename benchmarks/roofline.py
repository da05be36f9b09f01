"""The modelled time of a train step on one GPU, from its compiled program. Nothing runs, so it needs no GPU.

python -m benchmarks roofline [--gpu A100]                         the cases with targets
python -m benchmarks.roofline llama model.layers=2 --top 10        one case or preset, with its costliest fusions
"""

import argparse
import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.measure import Row
from mxla import Config, InputError
from mxla.cluster.gpus import GPUS, Gpu
from mxla.config.vocabulary import resolve_model_sizes
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.kernels.attention.hopper import TUNINGS
from mxla.kernels.attention.hopper_keys import split_schedule
from mxla.kernels.attention.mask import make_mask
from mxla.kernels.attention.tiles import TileRange
from mxla.kernels.hopper import Chip
from mxla.models.flops import flops_per_token
from mxla.planning.aot_compile import compile_for, stand_ins, workload
from mxla.planning.launches import Launch, Step

_SMALL_MOE = {"model": {"layers": 6, "vocab_size": 50304, "moe.experts": 64}}
# A preset and its settings. The first two are the steps of the benchmarks `gpt2` and `llama`.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2-124m", {"train.batch_size": 128}),
    "llama": ("llama3.2-1b", {"train.batch_size": 4}),
    "moe": ("qwen3-30b-a3b", _SMALL_MOE | {"train": {"batch_size": 16, "micro_batch_size": 4}}),
}
_H100_TARGET_MS = {"gpt2": 205, "llama": 242, "moe": 435}


def config_of(case: str, overrides: Sequence[str] = ()) -> Config:
    """Returns the settings of one of `CASES` or of a preset, changed by `overrides` such as `model.layers=2`."""
    preset, settings = CASES.get(case, (case, {}))
    return resolve_model_sizes(Config.load(preset, settings).override(overrides), Tokenizer.size)


def model_step(config: Config, gpu: Gpu = GPUS["H100"]) -> Step:
    """Compiles the step for one GPU, and prices its kernels. The load on any experts is taken to be even."""
    train_step, compiled = compile_for(config, 1, gpu)
    for operation, backend in stand_ins(train_step).items():
        print(f"cuDNN's {operation} cannot be compiled without a GPU, so the {backend} kernel takes its place.")
    return Step(compiled.as_text(), gpu, workload(train_step))


def summed(launches: Iterable[Launch], by: Callable[[Launch], str]) -> dict[str, Launch]:
    """Adds up the launches to which `by` gives the same name, and returns the sums with the longest first."""
    groups = collections.defaultdict(list)
    for launch in launches:
        groups[by(launch)].append(launch)
    sums = {}
    for name, group in groups.items():
        figures = (sum(getattr(launch, field) for launch in group) for field in ("times", "seconds", "bytes", "flops"))
        sums[name] = Launch(group[0].category, name, *figures)
    return dict(sorted(sums.items(), key=lambda item: -item[1].seconds))


def _print_table(title: str, rows: dict[str, Launch]) -> None:
    print(f"{'ms':>8}{'launches':>10}{'GB':>8}{'TFLOP':>8}  {title}")
    for name, row in rows.items():
        print(f"{row.seconds * 1e3:8.1f}{row.times:10}{row.bytes / 1e9:8.1f}{row.flops / 1e12:8.1f}  {name}")


def report(name: str, config: Config, gpu: Gpu, top: int = 0) -> tuple[float, dict[str, Any]]:
    """Prints the step by category, and its `top` costliest kernels without matmuls. Returns its ms, and its totals."""
    step = model_step(config, gpu)
    total = summed(step.launches, lambda _: "total")["total"]
    categories = summed(step.launches, lambda launch: launch.category)
    _print_table(f"{name} on one {gpu.name}, modelled", categories | {"total": total})
    if top:
        others = summed((x for x in step.launches if not x.flops), lambda x: f"{x.category}: {x.description}")
        _print_table("the costliest kernels without matmuls", dict(list(others.items())[:top]))
    if step.host_loops:
        print(f"{step.host_loops} loops make the host wait. Each counts as one iteration, so the step takes longer.")
    train = config.train
    model_flops = flops_per_token(config.model, train.seq_len) * train.batch_size * train.seq_len
    mfu = model_flops / (total.seconds * gpu.tflops * 1e12)
    details = {"MFU": mfu, "GB": total.bytes / 1e9, "launches": total.times, "host loops": step.host_loops}
    jax.clear_caches()
    return total.seconds * 1e3, details


def attention_balance(batch: int, length: int, key_size: int) -> float:
    """Returns the busiest SM's work over the mean in attention's backward kernel, for 32 heads in 8 groups on an H100.

    It is the mean over 20 batches of documents whose lengths are log-normal, with a mean of 1,000 tokens.
    """
    tiling = TUNINGS[key_size, key_size].keys
    tokens = batch * length
    schedule = split_schedule(heads=32, groups=8, tiles=tokens // tiling.held, chip=Chip())

    @jax.jit
    def ratio(documents_T: jax.Array) -> jax.Array:
        mask = make_mask(1, tokens, documents_BS=documents_T[None])
        steps_N = TileRange.of(mask.queries, tiling.held, tiling.streamed).steps
        loads = schedule.deal(steps_N, tiling.sort_gain).loads(steps_N)
        return loads.max() / loads.mean()

    ratios = []
    for seed in range(20):
        lengths = np.random.default_rng(seed).lognormal(6.3, 1.1, 4000).astype(int) + 1
        documents_T = np.repeat(np.arange(len(lengths)), lengths)[:tokens]
        ratios.append(ratio(documents_T + np.arange(tokens) // length))  # A row's end also ends its document.
    return float(np.mean(ratios))


def against_targets(gpu: Gpu = GPUS["H100"]) -> Iterator[Row]:
    """Yields each case's time, and Llama's with scanned layers and in FP8. Only an H100 has targets."""
    is_h100 = gpu.name == "H100"

    def target(ratio: float) -> float | None:
        return ratio if is_h100 else None

    times = {}
    for case, target_ms in _H100_TARGET_MS.items():
        times[case], details = report(case, config_of(case), gpu)
        yield Row(f"{case}, modelled", "ms", times[case], "an H100's target", target_ms, target(1), True, details)
    scanned, details = report("scanned llama", config_of("llama", ["train.scan_layers=true"]), gpu)
    yield Row(
        "llama with scanned layers, modelled", "ms", scanned, "unrolled", times["llama"], target(1.03), True, details
    )
    if gpu.capability >= 8.9:
        fp8, details = report("llama in FP8", config_of("llama", ["precision.compute=fp8"]), gpu)
        speeds = 1e3 / fp8, 1e3 / times["llama"]
        yield Row("llama in FP8, modelled", "steps/s", speeds[0], "bfloat16", speeds[1], target(1.25), details=details)
    if is_h100:
        for name, shape in {"Llama-3.2-1B": (4, 4096, 64), "Llama-3-8B": (1, 8192, 128)}.items():
            balance = attention_balance(*shape)
            yield Row(f"{name}'s attention backward, busiest SM", "x", balance, "the mean", 1, 1.12, at_most=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", help=f"{', '.join(CASES)}, or a preset")
    parser.add_argument("overrides", nargs="*", metavar="SETTING=VALUE")
    parser.add_argument("--gpu", choices=GPUS, default="H100")
    parser.add_argument("--top", type=int, default=0, help="also list so many of the costliest kernels without matmuls")
    arguments = parser.parse_intermixed_args()
    try:
        report(arguments.case, config_of(arguments.case, arguments.overrides), GPUS[arguments.gpu], arguments.top)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
