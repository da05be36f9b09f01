"""The train step on one GPU: against PyTorch, in FP8, without CUDA graphs, and under other options of XLA."""

import contextlib
import functools
import gc
import itertools
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.gpu import worker
from benchmarks.measure import Row, median_seconds, mock_run, require_close
from benchmarks.profile import by_kernel
from benchmarks.step_sizes import OPTIONS_GIB, SIZES
from mxla import Config, Trainer
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.devices import find_devices
from mxla.cluster.gpus import GPUS, find_gpu, peak_tflops
from mxla.cluster.measures import peak_bytes
from mxla.kernels import tuning
from mxla.models.flops import flops_per_token
from mxla.planning.search import estimate_own_layout
from mxla.training.kernels import choose_kernels
from mxla.training.memory_check import memory_bytes
from mxla.training.train_step import TrainStep

_FIRST_STEP_SECONDS = 40
_TOY = {
    "model": {"layers": 1, "width": 64, "heads": 2, "head_size": 32, "mlp_width": 128, "vocab_size": 256},
    "train": {"seq_len": 64, "batch_size": 2, "micro_batch_size": 1},
    "kernels.attention": "xla",  # The interpreter would take minutes.
}


class Run:
    """A preset's step on one batch of random tokens. Making one traces the step, and takes no memory for its state."""

    def __init__(self, preset: str, settings: Mapping[str, Any], xla_options: Mapping[str, Any] | None = None) -> None:
        micro, microbatches, *_ = SIZES[preset]
        overrides = {"train.batch_size": micro * microbatches, "train.micro_batch_size": micro}
        overrides |= {"precision.compute": "bfloat16", **settings}
        if worker.rehearsing():
            overrides |= _TOY
            if preset == "llama3.2-1b":
                overrides["model.kv_heads"] = 1
        config, self.batch = mock_run(preset, **overrides)
        use_compilation_cache()
        train_step = TrainStep(config, find_devices())
        kernels = choose_kernels(train_step, None)
        self.config = config.override({"kernels": {name: getattr(kernels, name) for name in train_step.kernel_shapes}})
        self._microbatches = train_step.microbatches
        self._lowered = train_step.lower_train(kernels, train_step.microbatches)
        self._options = train_step.compiler_options | dict(xla_options or {})

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self._lowered.compile(self._options)

    def start(self) -> tuple[Trainer, list[float]]:
        """Returns a trainer that has taken its first step, with that step's loss and gradient norm."""
        gc.collect()  # An earlier trainer's state would not fit beside it.
        trainer = Trainer(self.config, batches=itertools.repeat(self.batch))
        # Handed over, since with jax 0.11.2 a step with Pallas kernels has another key in the cache each time.
        trainer.compiler.steps[self._microbatches] = self.compiled
        with worker.alone(_FIRST_STEP_SECONDS):
            return trainer, _loss_and_norm(trainer.step())

    def measure(self) -> tuple[list[float], float]:
        """Returns the first step's loss and gradient norm, and the speed in tokens a second."""
        trainer, first = self.start()
        (seconds,) = median_seconds(trainer.step, calls=2, rounds=4)
        return first, self.batch["tokens"].size / seconds


def _loss_and_norm(metrics: Mapping[str, Any]) -> list[float]:
    return [float(metrics["loss"]), float(metrics["grad_norm"])]


@contextlib.contextmanager
def _compiling(runs: Collection[Run]) -> Iterator[None]:
    """Compiles the runs' steps in threads while the body runs, and waits for them at its end."""
    with ThreadPoolExecutor(len(runs)) as pool:
        steps = pool.map(lambda run: run.compiled, runs)
        yield
        list(steps)


def _compile(runs: Collection[Run]) -> None:
    with _compiling(runs):
        pass


def _pytorch_step(config: Config, batch: Mapping[str, np.ndarray]) -> Any:
    """Returns PyTorch's train step on this batch, from the weights that a trainer would start with."""
    from benchmarks import torch_peer

    sharded_model = TrainStep(config.override({"train.scan_layers": False}), jax.devices()).sharded_model
    initial = sharded_model.initialize(config.train.seed)
    weights = {name: torch_peer.from_mxla(name, weight, config.model.num_kv_heads) for name, weight in initial.items()}
    return torch_peer.train_step(config, weights, batch)


def _release_pytorch() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def against_pytorch(preset: str, *, packed: bool, kernels: Mapping[str, str] = {}) -> Iterator[Row]:
    """Times a preset's step against PyTorch's, after checking that their losses and gradient norms agree.

    Both sides compile at once, and then each in turn has the GPU's memory. The last row is a profile of our step.
    """
    from benchmarks import torch_peer

    run = Run(preset, {"data.isolate_documents": packed, **kernels})
    size = SIZES[preset]
    config = run.config
    batch = run.batch
    worker.reserve(size.warm_up_gib)
    with _compiling([run]):
        torch_peer.wait(_pytorch_step(config.override({"model.layers": 1}), batch)())
        _release_pytorch()
    worker.reserve(size.gib)
    step = _pytorch_step(config, batch)
    expected = [[float(x) for x in step()] for _ in range(2)]
    (peer,) = median_seconds(step, calls=2, rounds=4, wait=torch_peer.wait)
    del step
    _release_pytorch()

    trainer, first = run.start()
    for (loss, norm), wanted in zip((first, _loss_and_norm(trainer.step())), expected, strict=True):
        require_close("the loss", loss, wanted[0], 2e-3)
        require_close("the gradient norm", norm, wanted[1], 2e-2)
    (ours,) = median_seconds(trainer.step, calls=2, rounds=4)
    device = jax.devices()[0]
    tokens = batch["tokens"].size
    train = config.train
    tflops = flops_per_token(config.model, train.seq_len) * tokens / ours / 1e12
    peak = peak_tflops(device.device_kind, "bfloat16")
    used = peak_bytes([device])
    details = {
        "TFLOP/s": tflops,
        "MFU": tflops / peak if peak else None,
        "attention": config.kernels.attention,
        "fusions": {name: getattr(config.kernels, name) for name in ("norm", "mlp", "loss")},
        "planned GiB": sum(
            estimate_own_layout(config, 1, find_gpu(device.device_kind) or GPUS["H100"]).memory.values()
        ),
        "compiled GiB": memory_bytes(run.compiled) / 2**30,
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
    recipes: tuple[str, ...] = ("current", "delayed", "blockwise"), kernels: Mapping[str, str] = {}
) -> Iterator[Row]:
    """Times each FP8 recipe against bfloat16, one trainer at a time, since two do not fit."""
    plain = {**kernels, "data.isolate_documents": False}
    peer_run = Run("llama3.2-1b", plain)
    runs = {
        recipe: Run(
            "llama3.2-1b", plain | {"kernels.mlp": "auto", "precision.compute": "fp8", "precision.fp8.recipe": recipe}
        )
        for recipe in recipes
    }
    _compile([peer_run, *runs.values()])
    worker.reserve(SIZES["llama3.2-1b"].gib)
    wanted, peer = peer_run.measure()
    for recipe, run in runs.items():
        actual, ours = run.measure()
        require_close("the loss", actual[0], wanted[0], 5e-3)
        require_close("the gradient norm", actual[1], wanted[1], 0.1)
        yield Row(f"llama3.2-1b in FP8, {recipe} scaling", "tokens/s", ours, "bfloat16", peer, 1.25)


def cuda_graphs(
    presets: tuple[str, ...] = ("demo-long", "gpt2-124m"), kernels: Mapping[str, str] = {}
) -> Iterator[Row]:
    """Times small models' steps with and without CUDA graphs."""
    for preset in presets:
        rows = {"demo-long": 16, "gpt2-124m": 8}[preset]
        settings = {"train.batch_size": rows, "train.micro_batch_size": rows, **kernels}
        settings["model.vocab_size"] = Config.load(preset).model.vocab_size or 257
        runs = [Run(preset, settings | {"train.cuda_graphs": graphs}) for graphs in (True, False)]
        _compile(runs)
        trainers, firsts = zip(*(run.start() for run in runs), strict=True)
        require_close("the loss", firsts[0][0], firsts[1][0], 1e-3)
        tokens = runs[0].batch["tokens"].size
        on, off = (tokens / seconds for seconds in median_seconds(*(t.step for t in trainers), calls=20))
        yield Row(f"{preset} with CUDA graphs, {tokens:,} tokens", "tokens/s", on, "without", off)


def with_options(options: Mapping[str, Any], kernels: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Times four layers of GPT-2 and of Llama under these XLA options, for `make gpu-tune`."""
    tuning.TABLES = Path("no tables")  # A candidate stands against the source's defaults.
    settings = {"model.layers": 4, **kernels, "kernels.mlp": "xla"}  # No trial may choose differently among the jobs.
    presets = ("gpt2-124m",) if worker.rehearsing() else ("gpt2-124m", "llama3.2-1b")
    runs = {preset: Run(preset, settings, options) for preset in presets}
    with worker.alone(240):  # XLA times its candidates for each matmul and fusion while it compiles.
        _compile(runs.values())
    worker.reserve(OPTIONS_GIB)
    for preset, run in runs.items():
        (loss, norm), speed = run.measure()
        yield {"preset": preset, "loss": loss, "grad_norm": norm, "tokens/s": speed}
