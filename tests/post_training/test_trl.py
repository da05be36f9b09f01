"""Losses and gradients are TRL's. Plain SGD makes each gradient show in the weights."""

import copy

import datasets
import numpy as np
import optax
import pytest
import torch
import transformers
import trl
from trl.trainer.distillation_trainer import _chunked_divergence_loss

import mxla
from mxla.formats.opening import open_model
from mxla.layers import vocabulary
from tests.post_training import support
from tests.post_training.support import LENGTH, from_model, pairs, prompts, saved_rows
from tests.pretrained import make
from tests.support import assert_close, exhaustive, trainer_on, weights

pytestmark = pytest.mark.slow
RATE = 0.1


def arguments(folder, **others):
    return {
        **{"output_dir": str(folder / "trl"), "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"},
        **{"max_grad_norm": 0, "lr_scheduler_type": "constant", "logging_steps": 1, "disable_tqdm": True},
        **{"gradient_checkpointing": False, **others},
    }


def sgd(model):
    return torch.optim.SGD(model.parameters(), RATE), None


def assert_same_updates(trainer, model, folder):
    """Compares what both have added to the weights of `folder / "model"`."""
    model.save_pretrained(folder / "after")
    before, after = ({k: w.read() for k, w in open_model(folder / x).weights().items()} for x in ("model", "after"))
    found = weights(trainer)
    wanted = {name: after[name] - before[name] for name in found}
    assert max(np.abs(x).max() for x in wanted.values()) > 1e-3
    assert_close({name: found[name] - before[name] for name in found}, wanted, 1e-3)


def by_hand(model, loss):
    loss.backward()
    sgd(model)[0].step()


@pytest.mark.parametrize(
    ("case", "shape"), [("llama", "chat"), exhaustive("gpt2", "text"), exhaustive("granite", "implicit")]
)
def test_dpo(case, shape, tmp_path):
    model = make(case, tmp_path / "model", **({"n_positions": 256} if case == "gpt2" else {}))
    rows = pairs(6, chat=shape != "text")
    if shape == "implicit":
        rows = [{key: row["prompt"] + row[key] for key in ("chosen", "rejected")} for row in rows]
    peer = trl.DPOTrainer(
        model,
        copy.deepcopy(model),
        trl.DPOConfig(**arguments(tmp_path, beta=0.2, max_steps=2, per_device_train_batch_size=6)),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(tmp_path / "model"),
        optimizers=sgd(model),
    )
    peer.train()
    settings = {"train": {"objective": "dpo", "steps": 2, "seq_len": 256}, "dpo": {"beta": 0.2}}
    config = from_model(tmp_path / "model", settings, {"data.paths": saved_rows(tmp_path, rows)})
    packed = mxla.Trainer(config).datasets.blends.sets[0].rows.size
    assert packed < 6
    trainer = mxla.Trainer(config.override({"train.batch_size": packed}), optimizer=optax.sgd(RATE))
    names = {"loss": "loss", "chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    names |= {
        "reward_margin": "rewards/margins",
        "reward_accuracy": "rewards/accuracies",
        "chosen_logprob": "logps/chosen",
    }
    for wanted in peer.state.log_history[:2]:
        metrics = trainer.step()
        for ours, theirs in names.items():
            assert float(metrics[ours]) == pytest.approx(wanted[theirs], rel=2e-4, abs=1e-4), ours
    assert_same_updates(trainer, model, tmp_path)


@pytest.mark.parametrize(
    ("student", "teacher", "settings"),
    [
        ("llama-tied", "gemma2", {}),
        ("gemma2", "mixtral", {"divergence": "reverse", "temperature": 1.7, "cross_entropy": 0.3}),
        exhaustive("gpt2", "nemotron_h", {"temperature": 0.6}),
    ],
)
def test_distillation(student, teacher, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "LOGITS_AT_ONCE", 2**15)
    models = make(student, tmp_path / "model"), make(teacher, tmp_path / "teacher", hidden_size=48)
    generator = np.random.default_rng(0)
    tokens = generator.integers(341, size=(3, 22))
    mask = generator.random((3, 21)) < 0.6
    ids = torch.tensor(tokens)
    hidden = [model.base_model(ids[:, :-1]).last_hidden_state for model in models]
    caps = [getattr(model.config, "final_logit_softcapping", None) for model in models]
    divergence, *_ = _chunked_divergence_loss(
        hidden[0],
        hidden[1].detach(),
        models[0].lm_head.weight,
        models[1].lm_head.weight.detach(),
        torch.tensor(mask),
        beta=float(settings.get("divergence") == "reverse"),
        student_final_logit_softcapping=caps[0],
        teacher_final_logit_softcapping=caps[1],
        temperature=settings.get("temperature", 1.0),
    )
    cross_entropy = torch.nn.functional.cross_entropy(models[0](ids[:, :-1]).logits[mask], ids[:, 1:][mask])
    share = settings.get("cross_entropy", 0)
    loss = (1 - share) * divergence + share * cross_entropy
    by_hand(models[0], loss)

    train = {"objective": "distill", "seq_len": 21, "batch_size": 3}
    distill = settings | {"teacher": str(tmp_path / "teacher")}
    config = from_model(
        tmp_path / "model", {"train": train, "distill": distill, "model.dropout": 0, "model.attention_dropout": 0}
    )
    batch = {"tokens": tokens, "loss_mask": mask}
    trainer = trainer_on(config, batch, optimizer=optax.sgd(RATE))
    assert trainer.evaluate([batch]) == pytest.approx(loss.item(), rel=1e-5)
    metrics = trainer.step()
    for name, wanted in {"loss": loss, "divergence": divergence, "cross_entropy": cross_entropy}.items():
        assert float(metrics[name]) == pytest.approx(wanted.item(), rel=1e-5), name
    assert_same_updates(trainer, models[0], tmp_path)


TRL_NAMES = {
    "loss": "loss_type",
    "ratio": "importance_sampling_level",
    "iterations": "num_iterations",
    "group_size": "num_generations",
    "max_new_tokens": "max_completion_length",
    "mask_truncated": "mask_truncated_completions",
    "correction": "vllm_importance_sampling_mode",
    "correction_cap": "vllm_importance_sampling_clip_max",
}


def grpo_peer(model, folder, settings, rows, kind=trl.GRPOTrainer):
    options = {TRL_NAMES.get(name, name): value for name, value in settings.items()}
    steps = settings.get("iterations", 1)
    return kind(
        model,
        [support.length] * len(settings.get("reward_weights", [1])),
        trl.GRPOConfig(**arguments(folder, max_steps=steps, per_device_train_batch_size=8, **options)),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder / "model"),
        optimizers=sgd(model),
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"iterations": 3, "epsilon": 0.1, "epsilon_high": 0.15, "beta": 0.3, "temperature": 0.8},
        exhaustive({}),
        exhaustive({"loss": "grpo", "ratio": "sequence", "iterations": 2, "epsilon": 0.02, "scale_rewards": "batch"}),
        exhaustive({"loss": "dr_grpo", "scale_rewards": "none", "mask_truncated": True, "reward_weights": [0.5, -0.2]}),
    ],
    ids=str,
)
def test_a_step_of_grpo_on_the_same_completions(settings, tmp_path):
    model = make("llama", tmp_path / "model")
    model.lm_head.weight.data[0] = 1.5 * model.lm_head.weight.data[0].sign()  # So that some completions end.
    model.save_pretrained(tmp_path / "model")
    model.config._name_or_path = str(tmp_path / "model")  # TRL loads its reference from there.
    settings = settings | {"group_size": 4, "max_new_tokens": 6}
    rows = prompts(2)
    rewards = [LENGTH] * len(settings.get("reward_weights", [1]))
    config = from_model(
        tmp_path / "model",
        {"train": {"objective": "grpo", "seq_len": 40, "micro_batch_size": 2}, "grpo": settings | {"reward": rewards}},
        {"data.paths": saved_rows(tmp_path, rows)},
    )
    trainer = mxla.Trainer(config, optimizer=optax.sgd(RATE))
    metrics = trainer.step()
    seen = support.SEEN[-1]
    assert 0 < metrics["truncated_fraction"] < 1 and metrics["sampler_gap"] < 1.001

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *arguments, **options):
            result = super()._generate_single_turn(prompt_ids, *arguments, **options)
            starts = [seen["prompts"].index(self.processing_class.decode(ids)) for ids in prompt_ids]
            return [seen["completion_ids"][start + n % 4] for n, start in enumerate(starts)], *result[1:]

    peer = grpo_peer(model, tmp_path, settings, rows, Replaying)
    peer.train()
    history = peer.state.log_history[:-1]
    assert metrics["reward"] == pytest.approx(history[0]["reward"], rel=1e-5)
    assert float(metrics["loss"]) == pytest.approx(np.mean([row["loss"] for row in history]), abs=1e-4)
    if settings.get("iterations", 1) > 1:
        assert metrics["clipped_fraction"] > 0
    assert_same_updates(trainer, model, tmp_path)


@pytest.mark.parametrize(
    "correction", ["sequence_mask", *map(exhaustive, ("sequence_truncate", "token_mask", "token_truncate"))]
)
def test_grpos_correction_for_the_sampler(correction, tmp_path):
    model = make("gemma2", tmp_path / "model")
    settings = {"correction": correction, "correction_cap": 1.3, "group_size": 4, "temperature": 1.4}
    peer = grpo_peer(model, tmp_path, settings, prompts(2))
    generator = np.random.default_rng(0)
    tokens = generator.integers(341, size=(8, 10))
    ids = torch.tensor(tokens)
    mask = np.arange(6) < generator.integers(1, 7, (8, 1))
    advantages = generator.normal(size=8).astype(np.float32)
    logits = model(ids[:, :-1]).logits.detach() / 1.4
    sampled = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] + 0.3 * torch.randn(8, 9)
    peer.use_vllm, peer.current_gradient_accumulation_steps = True, 1
    inputs = {"prompt_ids": ids[:, :4], "prompt_mask": torch.ones(8, 4), "completion_ids": ids[:, 4:]}
    inputs |= {"completion_mask": torch.tensor(mask).long(), "advantages": torch.tensor(advantages)}
    inputs |= {"sampling_per_token_logps": sampled[:, 3:], "num_items_in_batch": torch.tensor(mask.sum())}
    loss = peer._compute_loss(model.train(), inputs)
    by_hand(model, loss)

    config = from_model(tmp_path / "model", {"train": {"objective": "grpo", "seq_len": 9}, "grpo": settings})
    batch = {"tokens": tokens, "loss_mask": np.pad(mask, [(0, 0), (3, 0)]), "sampler_logprobs": sampled.numpy()}
    trainer = trainer_on(config, batch | {"advantages": advantages[:, None].repeat(9, 1)}, optimizer=optax.sgd(RATE))
    metrics = trainer.step()
    assert 0 < metrics["capped_fraction"] < 1
    assert float(metrics["loss"]) == pytest.approx(loss.item(), rel=1e-4)
    assert_same_updates(trainer, model, tmp_path)
