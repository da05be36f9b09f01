"""The train step on one GPU: against PyTorch, in FP8, without CUDA graphs, and under other options of XLA."""

import gc
import itertools
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.gpu import worker
from benchmarks.measure import Row, median_seconds, mock_run, require_close
from benchmarks.profile import by_kernel
from benchmarks.step_sizes import OPTIONS_GIB, SIZES
from mxla import Config, Trainer
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.devices import find_devices
from mxla.cluster.gpus import GPUS, peak_tflops, row_of
from mxla.cluster.measures import peak_bytes
from mxla.kernels import tuning
from mxla.kernels.target import Target
from mxla.models.flops import flops_per_token
from mxla.planning.search import as_it_is
from mxla.training.fitting import memory_bytes
from mxla.training.kernels import untried_kernels
from mxla.training.program import Program

_TOY = {
    "model": {"layers": 1, "width": 64, "heads": 2, "head_size": 32, "mlp_width": 128, "vocab_size": 256},
    "train": {"seq_len": 64, "batch_size": 2, "micro_batch_size": 1},
    "kernels.attention": "xla",  # The interpreter would take minutes.
}


class Run(NamedTuple):
    """A preset's step on one batch of random tokens."""

    config: Config
    batch: dict[str, np.ndarray]
    xla_options: Mapping[str, Any] = {}

    @classmethod
    def of(cls, preset: str, settings: Mapping[str, Any]) -> "Run":
        micro, microbatches, *_ = SIZES[preset]
        given = {
            "train.batch_size": micro * microbatches,
            "train.micro_batch_size": micro,
            "precision.compute": "bfloat16",
        }
        given |= settings
        if worker.rehearsing():
            given |= _TOY | ({"model.kv_heads": 1} if preset == "llama3.2-1b" else {})
        return cls(*mock_run(preset, **given))

    def compile_ahead(self) -> Future:
        """Into JAX's cache, in the background. It takes no memory for the state, so several can do so at once."""
        use_compilation_cache()
        program = Program(self.config, find_devices())
        lowered = program.lower_train(untried_kernels(program), program.microbatches)
        return ThreadPoolExecutor(1).submit(lowered.compile, program.compiler_options | dict(self.xla_options))

    def trainer(self) -> Trainer:
        gc.collect()  # An earlier trainer's state would not fit beside it.
        trainer = Trainer(self.config, batches=itertools.repeat(self.batch))
        trainer._program.compiler_options |= self.xla_options
        return trainer

    def measure(self) -> tuple[list[float], float]:
        """The first step's loss and gradient norm, and the tokens a second."""
        trainer = self.trainer()
        first = trainer.step()
        (seconds,) = median_seconds(trainer.step, calls=2, rounds=4)
        return [float(first[name]) for name in ("loss", "grad_norm")], self.batch["tokens"].size / seconds


def _compile_together(runs: Iterable[Run]) -> None:
    for compiling in [run.compile_ahead() for run in runs]:
        compiling.result()


def _pytorch_step(config: Config, batch: Mapping[str, np.ndarray]) -> Any:
    """From the weights that a trainer would start with."""
    from benchmarks import torch_peer

    start = Program(config.override({"train.scan_layers": False}), jax.devices()).network.initialize(config.train.seed)
    weights = {name: torch_peer.from_mxla(name, x, config.model.groups) for name, x in start.items()}
    return torch_peer.train_step(config, weights, batch)


def _release_pytorch() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def against_pytorch(preset: str, *, packed: bool, attention: str = "auto") -> Iterator[Row]:
    """Both sides compile at once. Then each in turn has the GPU's memory. The last row is a profile of our step."""
    from benchmarks import torch_peer

    run, size = Run.of(preset, {"data.isolate_documents": packed, "kernels.attention": attention}), SIZES[preset]
    config, batch, _ = run
    compiling = run.compile_ahead()
    worker.reserve(size.warm_up_gib)
    torch_peer.wait(_pytorch_step(config.override({"model.layers": 1}), batch)())
    _release_pytorch()
    compiling.result()
    worker.reserve(size.warm_up_gib / 2)  # JAX keeps what it has taken.

    worker.reserve(size.gib)
    step = _pytorch_step(config, batch)
    expected = [[float(x) for x in step()] for _ in range(2)]
    (peer,) = median_seconds(step, calls=2, rounds=4, wait=torch_peer.wait)
    del step
    _release_pytorch()

    trainer = run.trainer()
    for loss, norm in expected:
        found = trainer.step()
        require_close("the loss", float(found["loss"]), loss, 2e-3)
        require_close("the gradient norm", float(found["grad_norm"]), norm, 2e-2)
    (ours,) = median_seconds(trainer.step, calls=2, rounds=4)
    device, tokens, train = jax.devices()[0], batch["tokens"].size, config.train
    tflops, peak = (
        flops_per_token(config.model, train.seq_len) * tokens / ours / 1e12,
        peak_tflops(device.device_kind, "bfloat16"),
    )
    used = peak_bytes([device])
    details = {
        "TFLOP/s": tflops,
        "MFU": tflops / peak if peak else None,
        "attention": trainer._compiler.kernels.attention,
        "planned GiB": sum(as_it_is(config, 1, row_of(device.device_kind) or GPUS["H100"]).memory.values()),
        "compiled GiB": memory_bytes(trainer._compiled()) / 2**30,
        "peak GiB": used and used / 2**30,
    }
    name = preset + (", packed" if packed else "")
    peer_name = "PyTorch with FlexAttention" if packed else "PyTorch"
    shape = f"{train.batch_size} x {train.seq_len:,} tokens"
    yield Row(f"{name}, {shape}", "tokens/s", tokens / ours, peer_name, tokens / peer, 1.15, details=details)
    kernels = by_kernel(trainer.step)
    yield Row(
        f"{name}, time in kernels", "ms", sum(kernels.values()), "the step", 1e3 * ours, details={"kernels": kernels}
    )


def fp8_against_bfloat16(
    recipes: tuple[str, ...] = ("current", "delayed", "blockwise"), attention: str = "auto"
) -> Iterator[Row]:
    """One trainer at a time, since two do not fit."""
    plain = {"kernels.attention": attention, "data.isolate_documents": False}
    peer_run = Run.of("llama3.2-1b", plain)
    runs = {x: Run.of("llama3.2-1b", plain | {"precision.compute": "fp8", "precision.fp8.recipe": x}) for x in recipes}
    _compile_together([peer_run, *runs.values()])
    worker.reserve(SIZES["llama3.2-1b"].gib)
    wanted, peer = peer_run.measure()
    for recipe, run in runs.items():
        found, ours = run.measure()
        require_close("the loss", found[0], wanted[0], 5e-3)
        require_close("the gradient norm", found[1], wanted[1], 0.1)
        yield Row(f"llama3.2-1b in FP8, {recipe} scaling", "tokens/s", ours, "bfloat16", peer, 1.25)


def cuda_graphs(presets: tuple[str, ...] = ("demo-long", "gpt2-124m"), attention: str = "auto") -> Iterator[Row]:
    for preset in presets:
        rows = {"demo-long": 16, "gpt2-124m": 8}[preset]
        settings = {"train.batch_size": rows, "train.micro_batch_size": rows, "kernels.attention": attention}
        settings["model.vocab_size"] = Config.load(preset).model.vocab_size or 257
        runs = [Run.of(preset, settings | {"train.cuda_graphs": graphs}) for graphs in (True, False)]
        _compile_together(runs)
        trainers = [run.trainer() for run in runs]
        require_close("the loss", *(float(trainer.step()["loss"]) for trainer in trainers), 1e-3)
        tokens = runs[0].batch["tokens"].size
        on, off = (tokens / seconds for seconds in median_seconds(*(t.step for t in trainers), calls=20))
        yield Row(f"{preset} with CUDA graphs, {tokens:,} tokens", "tokens/s", on, "without", off)


def with_options(options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Four layers of GPT-2 and of Llama under some of XLA's options, for `make gpu-tune`."""
    tuning.TABLES = Path("no tables")  # A candidate stands against the source's defaults.
    settings = {"model.layers": 4, "kernels.attention": "pallas" if Target.of(find_devices()[0]).hopper else "cudnn"}
    presets = ("gpt2-124m",) if worker.rehearsing() else ("gpt2-124m", "llama3.2-1b")
    runs = {preset: Run.of(preset, settings)._replace(xla_options=options) for preset in presets}
    _compile_together(runs.values())
    worker.reserve(OPTIONS_GIB)
    for preset, run in runs.items():
        (loss, norm), speed = run.measure()
        yield {"preset": preset, "loss": loss, "grad_norm": norm, "tokens/s": speed}
