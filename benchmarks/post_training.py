"""Post-training: steps against TRL's on a CPU and against SFT's on a GPU, and each method compiled for 8 H100s."""

import copy
import functools
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import mxla
from benchmarks.measure import Row, median_seconds, require_near
from mxla.formats.loading import model_and_tokenizer_settings
from mxla.formats.opening import open_model
from mxla.planning.aot_compile import DEVICELESS_OPTIONS, compile_for, stand_ins
from mxla.runtime.sharded_model import device_bytes
from mxla.training.kernels import untried_kernels
from mxla.training.memory_check import memory_bytes, teacher_bytes
from mxla.training.rollouts.sampler import EnginePlan
from mxla.training.teacher import TeacherPass

_SMALL, _LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
_EXAMPLES = 8  # In a step.
_BUDGET_GIB = 72
_WORDS = np.random.Generator.__doc__.split() * 8


def _texts(seed: int, fewest: int, most: int) -> list[str]:
    """Lengths in words are log-uniform, as those of real replies roughly are."""
    generator = np.random.default_rng(seed)
    sizes = np.geomspace(fewest, most, _EXAMPLES).round().astype(int)
    return [" ".join(_WORDS[generator.integers(200) :][:size]) for size in generator.permutation(sizes)]


def _turns(role: str, texts: list[str]) -> list[list[dict[str, str]]]:
    return [[{"role": role, "content": text}] for text in texts]


def _trainer(rows: list[dict[str, Any]], settings: dict[str, Any]) -> mxla.Trainer:
    """A trainer whose every step has all the rows."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        own = {"checkpoint.start_from": _SMALL, "data": {"paths": str(path), "validation_fraction": 0}}
        own |= {"train.steps": 100, "precision.compute": "float32", "optimizer.lr": 1e-6}
        config = mxla.Config.from_settings(model_and_tokenizer_settings(open_model(_SMALL)), own, settings)
        if config.train.objective != "grpo":
            config = config.override({"train.batch_size": mxla.Trainer(config).datasets.blends.sets[0].rows.size})
        return mxla.Trainer(config)


def _peer(name: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")


def _trl(kind: str, rows: list[dict[str, Any]], *models: Any, size: int = _EXAMPLES, **options: Any) -> Any:
    """One of TRL's trainers, without its default of gradient checkpointing, which only slows it here."""
    import datasets
    import transformers
    import trl

    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    arguments = getattr(trl, f"{kind}Config")(tempfile.gettempdir(), per_device_train_batch_size=size, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_SMALL)
    dataset = datasets.Dataset.from_list(rows)
    return getattr(trl, f"{kind}Trainer")(*models, arguments, train_dataset=dataset, processing_class=tokenizer)


def _torch_step(model: Any, backward: Callable[[], Any]) -> Callable[[], float]:
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step() -> float:
        backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(norm)

    return step


def _trl_step(peer: Any) -> Callable[[], float]:
    batch = next(iter(peer.get_train_dataloader()))
    peer.current_gradient_accumulation_steps = 1
    return _torch_step(peer.model, lambda: peer.training_step(peer.model, copy.deepcopy(batch), None))


def _against(name: str, trainer: mxla.Trainer, theirs: Callable[[], float], target: float, *, same: bool = True) -> Row:
    """With `same`, both sides have the same data, and so must have the same gradient norm."""
    if same:
        require_near("the gradient norm", [float(trainer.step()["grad_norm"])], [theirs()])
    ours, peers = median_seconds(lambda: trainer.step()["loss"], theirs, calls=1, rounds=3)
    return Row(name, "steps/min", 60 / ours, "TRL", 60 / peers, target)


def dpo() -> Iterator[Row]:
    """Eight pairs, with prompts of 4 to 40 words and answers of 4 to 80."""
    columns = _turns("user", _texts(0, 4, 40)), *(_turns("assistant", _texts(seed, 4, 80)) for seed in (1, 2))
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in zip(*columns, strict=True)]
    trainer = _trainer(rows, {"train": {"objective": "dpo", "seq_len": 512}, "data.pack_tokens": 512})
    yield _against("DPO", trainer, _trl_step(_trl("DPO", rows, _peer(_SMALL), _peer(_SMALL))), 1.3)


def distillation() -> Iterator[Row]:
    """Eight such examples. TRL's trainer samples its own, so its loss is called on a padded batch as it would be."""
    import torch
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    columns = _turns("user", _texts(0, 4, 40)), _turns("assistant", _texts(1, 4, 80))
    rows = [{"messages": asked + answer} for asked, answer in zip(*columns, strict=True)]
    settings = {"train": {"objective": "distill", "seq_len": 256}, "data.pack_tokens": 256, "distill.teacher": _LARGE}
    trainer = _trainer(rows, settings)
    student, teacher = _peer(_SMALL), _peer(_LARGE)
    packed = trainer.datasets.batch(range(trainer.config.train.batch_size))
    examples = [
        (tokens[own], mask[own])
        for tokens, mask, ids, padding in zip(
            *map(packed.get, ("tokens", "loss_mask", "documents", "padding")), strict=True
        )
        for own in (ids == number for number in np.unique(ids[~padding]))
    ]
    ids, mask = (torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, x)), True) for x in zip(*examples, strict=True))

    def backward() -> None:
        with torch.no_grad():
            of_teacher = teacher.model(ids).last_hidden_state[mask > 0][None]
        hidden = student.model(ids).last_hidden_state[mask > 0][None]
        tables = student.lm_head.weight, teacher.lm_head.weight.detach()
        _chunked_divergence_loss(hidden, of_teacher, *tables, torch.ones(hidden.shape[:2]), beta=0.0)[0].backward()

    yield _against("Distillation from 360M", trainer, _torch_step(student, backward), 1.3)


def shorter(completion_ids: list[list[int]], **others: Any) -> list[float]:
    return [-float(len(ids) + sum(ids) % 5) for ids in completion_ids]


def grpo() -> Iterator[Row]:
    """Two prompts with eight completions each, of up to 64 tokens. Each side samples its own."""
    questions = ["Name a fruit.", f"Sum up in one line: {_texts(0, 30, 30)[0]}"]
    rows = [{"prompt": turns} for turns in _turns("user", questions)]
    settings = {"train": {"objective": "grpo", "batch_size": 16}}
    settings["grpo"] = {"reward": f"{__name__}:shorter", "max_new_tokens": 64}
    trainer = _trainer(rows, settings)
    peer = _trl("GRPO", rows, _peer(_SMALL), shorter, size=16, max_completion_length=64)
    yield _against("GRPO, with rollouts", trainer, _trl_step(peer), 2, same=False)

    metrics = trainer.step()
    batch = trainer.source.next_inputs(trainer.counters, trainer.state.weights)
    trainer.source.next_inputs = lambda *_: batch
    seconds = median_seconds(lambda: _hand_over(trainer), lambda: trainer.step()["loss"], calls=1, rounds=2)
    yield Row("Handing weights to the engine", "s", seconds[0], "a train step", seconds[1], 0.1, at_most=True)
    yield _gap_row(trainer, metrics)
    trainer.release()
    in_bfloat16 = _trainer(rows, settings | {"precision.compute": "bfloat16", "train.batch_size": 8})
    yield _gap_row(in_bfloat16, in_bfloat16.step())


def _hand_over(trainer: mxla.Trainer) -> None:
    sampler = trainer.source.sampler
    sampler.hand_over(trainer.state.weights)
    for engine in sampler.engines.values():
        jax.block_until_ready((engine.runner.weights, engine.runner.state))
        engine.sleep()


def _gap_row(trainer: mxla.Trainer, metrics: dict[str, Any]) -> Row:
    dtype = trainer.train_step.sharded_model.dtype.name
    target = 1.001 if dtype == "float32" else 1.05
    gap = float(metrics["sampler_gap"])
    return Row(f"The sampler's probabilities in {dtype}", "times the trainer's", gap, "equal", 1, target, at_most=True)


def against_cross_entropy(
    objective: str, preset: str = "llama3.2-1b", length: int = 4096, **sizes: Any
) -> Iterator[Row]:
    """A step on 4 rows of 4 documents, with random weights. The teacher is as large as the student."""
    config = mxla.Config.load(preset, sizes).override(
        {"train": {"seq_len": length, "batch_size": 4, "micro_batch_size": 4}}
    )
    generator = np.random.default_rng(0)
    batch = {"tokens": generator.integers(config.model.vocabulary, size=(4, length + 1))}
    batch["documents"] = np.tile(np.arange(length) * 4 // length, (4, 1))
    plain = mxla.Trainer(config, batches=itertools.repeat(batch))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"distill.teacher": plain.model.save(Path(folder) / "teacher")} if objective == "distill" else {}
        trainer = mxla.Trainer(
            config.override({"train.objective": objective} | settings), batches=itertools.repeat(batch)
        )
    loss = float(trainer.step()["loss"])  # The model equals both its reference and its teacher.
    if abs(loss - (np.log(2) if objective == "dpo" else 0)) > 0.02:
        raise AssertionError(f"the first loss is {loss}")
    ours, theirs = median_seconds(lambda: trainer.step()["loss"], lambda: plain.step()["loss"], calls=3, rounds=3)
    yield Row(f"{objective}, {preset}", "tokens/s", 4 * length / ours, "cross-entropy", 4 * length / theirs)


def grpo_phases(preset: str = "llama3.2-1b", length: int = 512, batch_size: int = 256, **sizes: Any) -> Iterator[Row]:
    """A step with random weights, whose completions all run to half of `length` after prompts of the other half."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        text = " ".join(_WORDS)
        path.write_text("".join(json.dumps({"prompt": f"{n} {text}"[: length // 2]}) + "\n" for n in range(batch_size)))
        train = {"objective": "grpo", "seq_len": length, "batch_size": batch_size, "micro_batch_size": batch_size // 8}
        settings = {"train": train, "data": {"paths": str(path), "tokenizer": "bytes"}, "optimizer.lr": 1e-6}
        settings["grpo"] = {"reward": f"{__name__}:shorter", "max_new_tokens": length // 2}
        trainer = mxla.Trainer(mxla.Config.load(preset, sizes).override(settings))
    metrics = trainer.step()
    source = trainer.source
    batch = source.next_inputs(trainer.counters, trainer.state.weights)
    sample = functools.partial(source.next_inputs, trainer.counters)
    source.next_inputs = lambda *_: batch
    sides = lambda: sample(trainer.state.weights).inputs, lambda: trainer.step()["loss"], lambda: _hand_over(trainer)
    rollouts, update, hand_over = median_seconds(*sides, calls=1, rounds=2)
    tokens = batch_size * metrics["completion_length"]
    details = {"seconds of rollouts": rollouts, "seconds of the update": update}
    yield Row(
        f"GRPO, {preset}",
        "new tokens/s",
        tokens / (rollouts + update),
        "rollouts alone",
        tokens / rollouts,
        details=details,
    )
    yield Row("Handing weights to the engine", "s", hand_over, "a train step", update, 0.1, at_most=True)
    yield _gap_row(trainer, metrics)


FOR_H100S = {
    "DPO": {"train.objective": "dpo"},
    "DPO with LoRA": {"train.objective": "dpo", "lora.rank": 16},
    "Distillation from llama3-70b": {"train.objective": "distill", "distill.teacher": "llama3-70b"},
    "GRPO with a KL term": {"train.objective": "grpo", "grpo": {"beta": 0.04, "max_new_tokens": 7168}},
}


def phases_gib(settings: dict[str, Any]) -> dict[str, float]:
    """Compiles each program of a method for Llama-3-8B on 8 H100s, and returns one GPU's memory while it runs."""
    config = mxla.Config.load("llama3-8b", {"parallel.fsdp": 8} | settings)
    train_step, compiled = compile_for(config, 8)
    state = device_bytes(train_step.abstract_state)
    phases = {"train step": memory_bytes(compiled) + teacher_bytes(train_step)}
    if config.distill.teacher:
        teacher = TeacherPass(train_step)
        kernels = untried_kernels(teacher.step).using(stand_ins(teacher.step))
        forward = teacher.lower(kernels).compile(teacher.step.compiler_options | DEVICELESS_OPTIONS)
        phases["teacher"] = state + memory_bytes(forward)
    if config.train.objective == "grpo":
        plan = EnginePlan(train_step, limit=_BUDGET_GIB * 2**30)
        step = plan.decode_steps(trial=False)[0]
        weights = step.sharded_model.abstract()
        shapes = (step.limits.slots, 1), step.limits.prefill_shapes[-1]
        programs = [step.compile(weights, *shape).program for shape in shapes]
        phases["rollouts"] = state + max(map(memory_bytes, programs))
    return {name: size / 2**30 for name, size in phases.items()}


def for_h100s() -> Iterator[Row]:
    for name, settings in FOR_H100S.items():
        start = time.process_time()
        phases = phases_gib(settings)
        details = phases | {"CPU seconds to compile": time.process_time() - start}
        yield Row(name, "GiB", max(phases.values()), "the budget", _BUDGET_GIB, 1, at_most=True, details=details)
