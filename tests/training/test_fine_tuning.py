"""Training from transformers' weights, in full and with LoRA, against PyTorch."""

import json
import logging
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import mxla
from mxla import InputError
from mxla.formats.opening import open_model
from mxla.inference.generation import generate
from mxla.models.flops import flops_correction
from tests.data.files import as_lines, byte_pairs, save, save_words, write
from tests.pretrained import TOKENS, assert_same_logits, logits, make, opened, rope
from tests.support import (
    assert_close,
    assert_identical,
    exhaustive,
    logical,
    mesh,
    recorder,
    set_weights,
    trainer_on,
    uneven_batch,
    weights,
    whole_state,
)

SHORT = {"train": {"steps": 2, "seq_len": 20, "batch_size": 8}, "parallel.data": 1, "log.every": 1}
LORA = {"lora": {"rank": 3, "alpha": 5}}


def starting_from(folder, *layers):
    base = open_model(folder).config.model_dump()
    return mxla.Config.from_settings(base, {"checkpoint.start_from": folder}, SHORT, *layers)


@pytest.mark.parametrize("layout", [{}, mesh(data=2, tensor=3)])
def test_twenty_adamw_steps_on_smollm2s_shape_follow_pytorch(layout, tmp_path):
    shape = {"hidden_size": 72, "intermediate_size": 192, "num_attention_heads": 9, "num_key_value_heads": 3}
    shape |= {"head_dim": 8, "num_hidden_layers": 3, "rms_norm_eps": 1e-5, **rope(rope_theta=100_000.0)}
    theirs = make("llama-tied", tmp_path, **shape)
    batches = np.random.default_rng(0).zipf(1.3, (20, 8, 25)) % 341
    rates = {"lr": 2e-3, "schedule": "constant", "weight_decay": 0.1, "beta2": 0.98}
    trainer = mxla.Trainer(
        starting_from(tmp_path, {"optimizer": rates, "train": {"seq_len": 24, "steps": 20}}, layout), batches=batches
    )
    groups = [
        {"params": [x for x in theirs.parameters() if x.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    optimizer, wanted = torch.optim.AdamW(groups, lr=2e-3, betas=(0.9, 0.98)), []
    for batch in torch.tensor(batches):
        optimizer.zero_grad()
        (loss := theirs(batch, labels=batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        wanted.append(loss.item())
    np.testing.assert_allclose([trainer.step()["loss"] for _ in batches], wanted, rtol=0, atol=1e-4)
    assert wanted[-1] < wanted[0] - 1


def with_live_adapters(config, **arguments):
    """While `b` is zero, `a` has no gradient."""
    trainer, generator = trainer_on(config, **arguments), np.random.default_rng(0)
    arrays = weights(trainer)
    for name in sorted(name for name in arrays if name.endswith("adapter.b")):
        arrays[name] = 0.1 * generator.standard_normal(arrays[name].shape, np.float32)
    set_weights(trainer, arrays)
    return trainer


def gradients_of(trainer):
    assert not trainer.step()["skipped"]
    return logical(trainer, trainer.state.optimizer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        exhaustive("llama", {}),
        ("llama-tied", mesh(data=2, tensor=2) | {"train.micro_batch_size": 1}),
        ("gpt2", mesh(fsdp=2, tensor=2) | {"train.micro_batch_size": 2, "lora.unfrozen": ["embedding", "norm"]}),
        exhaustive(
            "qwen3",
            mesh(data=2, fsdp=2) | {"train": {"recompute": "full", "scan_layers": False}, "lora.targets": "out"},
        ),
    ],
)
def test_adapters_get_the_gradient_that_the_merged_weights_pass_on(case, settings, tmp_path):
    """By the chain rule from the full model's gradient G: scale x G b' for a, and scale x a' G for b."""
    make(case, tmp_path / "in")
    config = starting_from(tmp_path / "in", LORA, settings)
    trainer = with_live_adapters(config, optimizer=recorder(), out=tmp_path / "run")
    trainer.save()
    merged = mxla.Run(tmp_path / "run").export(tmp_path / "merged")
    assert_same_logits(logits(opened(merged)), np.asarray(trainer.model(TOKENS)))
    full, arrays, wanted = gradients_of(trainer_on(starting_from(merged), optimizer=recorder())), weights(trainer), {}
    for name, gradient in full.items():
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] in config.lora.targets:
            a, b, outputs = arrays[f"{module}.adapter.a"], arrays[f"{module}.adapter.b"], range(1, gradient.ndim)
            wanted[f"{module}.adapter.a"] = 5 / 3 * np.tensordot(gradient, b, (outputs, outputs))
            wanted[f"{module}.adapter.b"] = 5 / 3 * np.tensordot(a.T, gradient, 1)
        elif config.lora.unfrozen and ("norm" in name or "embedding" in name):
            wanted[name] = gradient
    assert_close(gradients_of(trainer), wanted, 1e-4)


def test_lora_starts_as_the_source_moves_only_adapters_and_resumes(tmp_path):
    theirs = make("llama", tmp_path / "in", dtype=torch.bfloat16)
    model = mxla.load_model(tmp_path / "in", overrides=LORA)
    assert_same_logits(model(TOKENS), logits(theirs))
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 8
    config = starting_from(tmp_path / "in", LORA, {"precision.compute": "bfloat16"})
    trainer = trainer_on(config, out=tmp_path / "run")
    before = weights(trainer)
    trainer.step()
    trainer.save()
    trainer.step()
    for name, array in weights(trainer).items():
        assert (array.dtype.name == "float32") == (array != before[name]).any() == ("adapter" in name), name
    assert all("adapter" in name or name == "count" for name in logical(trainer, trainer.state.optimizer))
    resumed = trainer_on(config, out=tmp_path / "run")
    resumed.step()
    assert_identical(whole_state(resumed), whole_state(trainer))
    assert trainer_on(config.override({"precision.compute": "float32"}), out=tmp_path / "run").steps_done == 1
    for change in ({"lora.alpha": 1}, {"lora": None}):
        with pytest.raises(InputError, match=r"lora\.alpha was 5"):
            trainer_on(config.override(change), out=tmp_path / "run")
    adapters = 2 * 3 * ((24 + 160) + (96 + 24) + (24 + 80) + (40 + 24))
    matrices = 2 * 24 * (160 + 96 + 80 + 40) + 341 * 24
    assert flops_correction(trainer.train_step.sharded_model, config.model, 20) == 6 * adapters - 2 * matrices
    with pytest.raises(InputError, match="freeze random weights"):
        trainer_on(config.override({"checkpoint.start_from": None}))


QUESTION, ANSWER = "Hello there", "Fine <tool> 007"
CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 8, "unfrozen": "embedding", "save_base": True}}])
def test_a_chat_with_an_added_token_is_learnt_exported_and_answered(lora, tmp_path, capsys):
    size = byte_pairs().get_vocab_size()
    base = make("qwen3", tmp_path / "in", vocab_size=size)
    (data,) = write(tmp_path, {"chat.jsonl": as_lines([{"messages": CHAT}] * 8)})
    settings = {**SHORT, **lora, "train": {"steps": 60, "seq_len": 32, "batch_size": 2}, "optimizer.lr": 0.01}
    arguments = {"start_from": tmp_path / "in", "data": data, "out": tmp_path / "run"}
    run = mxla.train(**arguments, overrides=settings | {"data.added_tokens": "<tool>"})
    log = capsys.readouterr().err
    assert f"assistant\n⟦{ANSWER}<|im_end|>⟧" in log
    assert log.index(f"starting loss: {run.metrics[0]['loss']:.4f} on the first batch") < log.index("step 1/")

    shutil.rmtree(tmp_path / "in")
    longer = {"train.steps": 61, "optimizer.decay_steps": 60}
    assert mxla.train(**arguments, overrides=settings | longer).metrics[-1]["step"] == 61
    model, tokenizer = (
        opened(run.export(tmp_path / "out")),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    assert type(model) is type(base) and model.config.vocab_size == len(tokenizer) == size + 1
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**prompt, max_new_tokens=20)[0, prompt.input_ids.shape[1] :].tolist()
    assert tokenizer.decode(new) == ANSWER + "<|im_end|>" and size in new
    assert generate(run.path, QUESTION, max_new_tokens=20, temperature=0, seed=0, chat=True)[:2] == (ANSWER, new)


def test_a_larger_tokenizer_grows_both_tables_by_their_mean_and_another_is_refused(tmp_path):
    inner = byte_pairs()
    size = inner.get_vocab_size()
    theirs = make("llama", tmp_path / "in", vocab_size=size)
    inner.add_tokens(["<a>", "<b>"])
    larger = {"data.tokenizer": save(inner, tmp_path / "larger")}
    trainer = mxla.Trainer(starting_from(tmp_path / "in", larger, mesh(tensor=2)), batches=[])
    wanted = logits(theirs, TOKENS % size)
    assert_same_logits(trainer.model(TOKENS % size), np.dstack([wanted, *[wanted.mean(axis=2)] * 2]))
    table = weights(trainer)["embedding.tokens.weight"]
    np.testing.assert_allclose(table[size:], [table[:size].mean(axis=0)] * 2, atol=1e-6)
    with pytest.raises(InputError, match=r"lora\.unfrozen=embedding"):
        mxla.Trainer(starting_from(tmp_path / "in", larger, LORA), batches=[])
    for other in ("bytes", save_words(tmp_path / "words", {"?": 0, "<stop>": 1})):
        with pytest.raises(InputError, match="another tokenizer"):
            mxla.Trainer(starting_from(tmp_path / "in", {"data.tokenizer": other}), batches=[])
    with pytest.raises(InputError, match=r"embedding\.tokens\.weight as \(341, 24\), but .* \(341, 48\)"):
        make("llama", tmp_path / "other")
        mxla.Trainer(starting_from(tmp_path / "other", {"model.width": 48}), batches=[])


def test_a_source_in_a_yaml_file_passes_on_its_model_and_a_changed_setting_is_reported(tmp_path, corpus, caplog):
    make("llama", tmp_path / "in", tokenizer=False)
    (path,) = write(tmp_path, {"a.yaml": json.dumps({"checkpoint": {"start_from": str(tmp_path / "in")}})})
    with pytest.raises(InputError, match="has no tokenizer"):
        mxla.train(path, data=corpus, out=tmp_path / "run")
    run = mxla.train(path, data=corpus, tokenizer="bytes", out=tmp_path / "run", overrides=SHORT)
    assert run.config.model == open_model(tmp_path / "in").config.model
    with caplog.at_level(logging.WARNING):
        config = starting_from(tmp_path / "in", {"model.rotary.base": 5})
        mxla.Trainer(config, batches=[uneven_batch(config)])
    assert "model.rotary.base is 5.0, but the weights were trained with 321.0" in caplog.text
