"""On a CPU: the step against transformers, the loop against the bare step, and checkpoints."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from benchmarks.measure import Row, median_seconds, mock_run, require_close
from mxla import Trainer
from mxla.checkpoint.logical import to_logical
from mxla.training.loop import run_to_end
from mxla.training.state import Scalars

LLAMA = {
    "model": {"layers": 4, "width": 512, "heads": 8, "kv_heads": 4, "mlp_width": 1536, "vocab_size": 8192},
    "train": {"seq_len": 512, "batch_size": 2},
    "data": {"isolate_documents": False},
}


def against_transformers() -> Iterator[Row]:
    """Times a small Llama's step against transformers', after checking that both give the same losses."""
    import torch
    import transformers

    from benchmarks import torch_peer

    config, batch = mock_run("tiny", **LLAMA)
    sizes = config.model
    trainer = Trainer(config, batches=itertools.repeat(batch))
    peer = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=sizes.vocab_size,
            hidden_size=sizes.width,
            intermediate_size=sizes.mlp_width,
            num_hidden_layers=sizes.layers,
            num_attention_heads=sizes.heads,
            num_key_value_heads=sizes.kv_heads,
            rms_norm_eps=sizes.norm_epsilon,
            use_cache=False,
        )
    )
    ours = to_logical(trainer.state.weights, trainer.train_step.sharded_model.param_specs)
    ours = {name: torch_peer.from_mxla(name, array, sizes.num_kv_heads) for name, array in ours.items()}
    ordered = [ours["embedding.tokens.weight"]]
    for index in range(sizes.layers):
        qkv, out, up, down, *norms = (
            ours[f"layers.{index}.{name}.weight"]
            for name in ("attention.qkv", "attention.out", "mlp.up", "mlp.down", "attention.norm", "mlp.norm")
        )
        ordered += [
            *qkv.split([n * sizes.key_dim for n in (sizes.heads, sizes.num_kv_heads, sizes.num_kv_heads)]),
            out,
            *up.chunk(2),
            down,
            *norms,
        ]
    peer.load_state_dict(
        dict(zip(peer.state_dict(), [*ordered, ours["head.norm.weight"], ours["head.tokens.weight"]], strict=True))
    )
    optimizer = torch_peer.adamw(config, list(peer.parameters()))
    tokens, labels = (torch.tensor(batch[name]).long() for name in ("tokens", "labels"))

    def step() -> float:
        loss = torch.nn.functional.cross_entropy(peer(tokens).logits.flatten(0, 1), labels.flatten())
        loss.backward()
        torch_peer.update(config, optimizer)
        return loss.item()

    for _ in range(3):
        require_close("the loss", float(trainer.step()["loss"]), step(), 1e-5)
    speeds = [tokens.numel() / seconds for seconds in median_seconds(trainer.step, step, calls=3, rounds=7)]
    yield Row("Llama, 4 layers of 512, 2 x 512 tokens, float32", "tokens/s", speeds[0], "transformers", speeds[1], 1.1)


def _record_save_times(trainer: Trainer) -> list[float]:
    """Returns a list that gains the time at which each of this trainer's saves begins."""
    times = []
    start_save = trainer.start_save

    def timed_save() -> None:
        times.append(time.perf_counter())
        start_save()

    trainer.start_save = timed_save
    return times


def whole_loop() -> Iterator[Row]:
    """Times the training loop against bare compiled steps: 30 steps, each with a row of metrics, and one checkpoint."""
    config, batch = mock_run("tiny", **LLAMA, eval={"every": 0}, log={"every": 1})
    steps = 30
    looped = []
    bare = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            trainer = Trainer(config.override({"train.steps": steps + 1, "checkpoint.every": 20}), out=folder)
            trainer.step()
            # The run's last save has no steps to hide under, so the clock stops before it.
            save_times = _record_save_times(trainer)
            start = time.perf_counter()
            run_to_end(trainer, time.monotonic())
            looped.append(save_times[-1] - start)
        step = trainer.compiled_step()
        state = trainer.state
        inputs = trainer.train_step.place(batch)
        start = time.perf_counter()
        for _ in range(steps):
            state, metrics = step(state, inputs, Scalars(np.uint32(0), np.int32(1), np.float32(1e-4), np.float32(0.1)))
        assert not metrics["skipped"]
        bare.append(time.perf_counter() - start)
    speeds = [steps * batch["tokens"].size / statistics.median(times) for times in (looped, bare)]
    yield Row(
        "whole loop: data, logging, a checkpoint in 30 steps", "tokens/s", speeds[0], "bare step", speeds[1], 0.97
    )


def checkpoint() -> Iterator[Row]:
    """Times how long a background save holds up training, against a blocking Orbax save of the same state."""
    config, batch = mock_run(
        "tiny",
        model={"layers": 6, "width": 1024, "mlp_width": 3072, "vocab_size": 1024},
        train={"batch_size": 1, "seq_len": 8},
    )
    ours = []
    blocking = []
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(config, batches=itertools.repeat(batch), out=folder)
        for index in range(3):
            jax.block_until_ready(trainer.step())
            start = time.perf_counter()
            trainer.start_save()
            ours.append(time.perf_counter() - start)
            trainer.store.wait()
            start = time.perf_counter()
            ocp.PyTreeCheckpointer().save(Path(folder, f"plain{index}"), trainer.state)
            blocking.append(time.perf_counter() - start)
        assert all(
            np.asarray(array).size for array in trainer.store.latest().arrays("weights").values()
        )  # Verifies them.
    size = sum(array.nbytes for array in jax.tree.leaves(trainer.state)) / 1e9
    yield Row(
        f"wait for a checkpoint of {size:.1f} GB",
        "s",
        statistics.median(ours),
        "blocking Orbax save",
        statistics.median(blocking),
        0.25,
        at_most=True,
    )
