"""Adapters give the same logits and gradients in mxla and in PEFT, in both directions."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

import mxla
from mxla.api.exporting import export_model
from mxla.formats.opening import open_model
from tests.pretrained import assert_same_logits, logits, make, opened
from tests.support import assert_close, exhaustive, logical, mesh, recorder, set_weights, weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")  # About tied embeddings.
TOKENS = [[5, 9, 200, 7, 31]]


def trained(case, folder, **settings):
    """A run of one large step from the model of this case."""
    make(case, folder / "base")
    settings |= {"lora.rank": 2, "lora.alpha": 3, "optimizer.lr": 0.05, "optimizer.warmup_steps": 0}
    config = mxla.load_model(folder / "base").config.override(
        mesh(data=1) | {"train.seq_len": 4, "train.batch_size": 1}
    )
    trainer = mxla.Trainer(config.override(settings), batches=[{"tokens": np.array(TOKENS)}], out=folder / "run")
    trainer.step()
    trainer.save()
    return np.asarray(trainer.model(TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "unfrozen"),
    [
        ("llama-tied", ["embedding"]),
        exhaustive("gpt2", ["embedding"]),
        *(exhaustive(case, []) for case in ("qwen3", "phi3", "mixtral", "deepseek_v3", "qwen3_5_text")),
    ],
)
def test_peft_loads_a_runs_adapters(case, unfrozen, tmp_path):
    wanted = trained(case, tmp_path, **{"lora.unfrozen": unfrozen})
    export_model(tmp_path / "run", tmp_path / "adapter", form="peft")
    base = opened(tmp_path / "base")
    assert np.abs(logits(base, TOKENS) - wanted).max() > 0.05
    np.testing.assert_allclose(
        logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), TOKENS), wanted, atol=1e-4
    )
    np.testing.assert_allclose(mxla.load_model(tmp_path / "adapter")(TOKENS), wanted, atol=1e-4)
    with pytest.raises(mxla.InputError, match="no LoRA adapters"):
        export_model(tmp_path / "base", tmp_path / "other", form="peft")
    make("qwen2", tmp_path / "wrong")
    with pytest.raises(mxla.InputError, match="needs the frozen weights of its base"):
        export_model(
            tmp_path / "run", tmp_path / "other", form="peft", overrides={"checkpoint.start_from": tmp_path / "wrong"}
        )


BATCH = np.random.default_rng(0).integers(341, size=(4, 9))
USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FUSED_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def with_random_adapters(base, targets, settings, out):
    """A trainer whose optimizer only records the gradient."""
    sizes = {"train": {"seq_len": 8, "batch_size": 4}, "checkpoint.start_from": base}
    lora = {"lora": {"rank": 2, "alpha": 3, "targets": targets}}
    config = mxla.Config.from_settings(open_model(base).config.model_dump(), sizes, lora, mesh(), settings)
    trainer = mxla.Trainer(config, optimizer=recorder(), batches=[{"tokens": BATCH}], out=out)
    arrays, generator = weights(trainer), np.random.default_rng(0)
    for name in sorted(name for name in arrays if ".adapter." in name):
        arrays[name] = 0.2 * generator.standard_normal(arrays[name].shape, np.float32)
    set_weights(trainer, arrays)
    return trainer


def exported(trainer, folder):
    trainer.save()
    export_model(trainer.out, folder, form="peft")
    return safetensors.numpy.load_file(folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("case", "targets", "settings"),
    [
        ("llama", "q_proj,v_proj,up_proj", mesh(fsdp=2, tensor=2)),
        ("qwen2_moe", USUAL, mesh(data=2, tensor=2, expert=2, expert_tensor=2)),
        exhaustive("llama", "all-linear", mesh(pipeline=2, tensor=2) | {"train.micro_batch_size": 1}),
        exhaustive("llama", "k_proj,gate_proj", mesh(data=2, tensor=2, tensor_overlap=2)),
        exhaustive("gpt2", "all-linear", mesh(tensor=2)),
        exhaustive("gpt2", "c_proj", {}),
        exhaustive("phi3", "all-linear", mesh(tensor=2)),
        exhaustive("nemotron", "all-linear", {}),
        exhaustive("qwen3_5_text", "all-linear", mesh(tensor=2)),
        exhaustive("qwen3_next", "q_proj,in_proj_qkvz,in_proj_ba,out_proj,shared_expert_gate", mesh(tensor=2)),
        exhaustive("deepseek_v3", "q_a_proj,q_b_proj,kv_a_proj_with_mqa,kv_b_proj,down_proj", mesh(tensor=2)),
        exhaustive("deepseek_v3", USUAL, mesh(data=2, fsdp=2, expert=2)),
        exhaustive("mixtral", "w1,w2,w3", mesh(data=4, expert=4)),
        exhaustive("qwen3_moe", FUSED_EXPERTS, mesh(data=2, expert=2) | {"train.recompute": "full"}),
        exhaustive("gpt_oss", ["q_proj", *FUSED_EXPERTS], mesh(data=2, expert=2)),
    ],
    ids=str,
)
def test_pefts_names_give_pefts_adapters_logits_and_gradients(case, targets, settings, tmp_path):
    make(case, tmp_path / "base")
    trainer = with_random_adapters(tmp_path / "base", targets, settings, tmp_path / "run")
    ours = exported(trainer, tmp_path / "adapter")
    names = targets.split(",") if isinstance(targets, str) else targets
    options = {"target_modules": [name for name in names if "." not in name]}
    options |= {"target_parameters": [name for name in names if "." in name]}
    if targets == "all-linear":
        options = {"target_modules": targets}
    fresh = peft.get_peft_model(opened(tmp_path / "base"), peft.LoraConfig(r=2, **options))
    shapes = {name: tuple(tensor.shape) for name, tensor in peft.get_peft_model_state_dict(fresh).items()}
    assert {name: tensor.shape for name, tensor in ours.items()} == shapes
    if case == "llama" and targets != "all-linear":
        assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["target_modules"] == sorted(names)

    theirs = peft.PeftModel.from_pretrained(opened(tmp_path / "base"), tmp_path / "adapter", is_trainable=True).eval()
    wanted = logits(theirs, TOKENS)
    assert np.abs(logits(opened(tmp_path / "base"), TOKENS) - wanted).max() > 0.05
    assert_same_logits(trainer.model(TOKENS), wanted)
    merged, imported = (open_model(tmp_path / name).weights() for name in ("run", "adapter"))
    assert_close(*({name: weight.read() for name, weight in each.items()} for each in (merged, imported)), 1e-6)

    loss = theirs(torch.tensor(BATCH), labels=torch.tensor(BATCH)).loss
    loss.backward()
    assert trainer.step()["loss"] == pytest.approx(loss.item(), abs=1e-4)
    # The export lays the gradients out as it does the adapters. PEFT also trains the zeros between fused experts' Bs.
    set_weights(trainer, weights(trainer) | logical(trainer, trainer.state.optimizer))
    gradients = {
        name.replace(".default", ""): x.grad.numpy() for name, x in theirs.named_parameters() if x.requires_grad
    }
    assert_close(
        exported(trainer, tmp_path / "gradients"), {name: x * (ours[name] != 0) for name, x in gradients.items()}, 1e-4
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("phi3", "q_proj,v_proj,up_proj"),
        ("gpt2", "q_proj,k_proj,o_proj"),
        ("qwen2_moe", "up,down,experts.gate_up_proj"),
        ("gpt_oss", "gate_proj"),
        ("olmoe", "all-linear"),
    ],
)
def test_peft_loads_adapters_that_it_has_no_names_for(case, targets, tmp_path):
    make(case, tmp_path / "base")
    trainer = with_random_adapters(tmp_path / "base", targets, {}, tmp_path / "run")
    exported(trainer, tmp_path / "adapter")
    wanted = np.asarray(trainer.model(TOKENS))
    assert_same_logits(
        logits(peft.PeftModel.from_pretrained(opened(tmp_path / "base"), tmp_path / "adapter"), TOKENS), wanted
    )
    assert_same_logits(mxla.load_model(tmp_path / "adapter")(TOKENS), wanted)


def adapted(case, folder, added_tokens=0, **options):
    make(case, folder / "base")
    torch.manual_seed(0)
    base = opened(folder / "base")
    if added_tokens:
        base.resize_token_embeddings(base.config.vocab_size + added_tokens)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=3, **options)).eval()
    with torch.no_grad():
        for parameter in (x for x in theirs.parameters() if x.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(folder / "adapter")
    return theirs


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head"]}),
        (
            "llama",
            {
                "target_modules": "all-linear",
                "use_rslora": True,
                "rank_pattern": {"k_proj": 4},
                "alpha_pattern": {"1.mlp.up_proj": 9},
            },
        ),
        exhaustive("gpt2", {"fan_in_fan_out": True, "bias": "all"}),
        ("mixtral", {"target_modules": "all-linear"}),
        exhaustive("deepseek_v3", {"target_modules": "all-linear"}),
        exhaustive("qwen3_5_moe_text", {"target_modules": [], "target_parameters": FUSED_EXPERTS[::-1]}),
        exhaustive("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}),
        exhaustive(
            "gpt_oss",
            {
                "target_modules": "all-linear",
                "target_parameters": ["1.mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
            },
        ),
    ],
)
def test_an_adapter_of_pefts_is_a_model(case, options, tmp_path):
    wanted = logits(adapted(case, tmp_path, **options), TOKENS)
    np.testing.assert_allclose(mxla.load_model(tmp_path / "adapter")(TOKENS), wanted, atol=1e-4)
    assert np.abs(logits(opened(tmp_path / "base"), TOKENS) - wanted).max() > 0.05


def merged_weights(theirs, folder):
    """The weights of PEFT's own merge, with a head that is a parameter of its own."""
    for head in [x for name, x in theirs.named_modules() if name.endswith(("lm_head", "lm_head.base_layer"))]:
        if "weight" in head._parameters:
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
    merged = theirs.merge_and_unload()
    merged.config.tie_word_embeddings = False
    merged.save_pretrained(folder)
    return {name: weight.read() for name, weight in open_model(folder).weights().items()}


@pytest.mark.parametrize(
    ("case", "options", "added_tokens", "is_tied"),
    [
        ("llama-tied", {"modules_to_save": ["embed_tokens", "lm_head"]}, 0, False),
        ("llama-tied", {"modules_to_save": ["lm_head"]}, 0, False),
        ("llama-tied", {"target_modules": ["q_proj", "lm_head"]}, 0, False),
        ("llama-tied", {"modules_to_save": ["embed_tokens"]}, 2, False),
        ("llama-tied", {}, 1, True),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}, 3, False),
        (
            "llama",
            {"target_modules": [], "target_parameters": ["q_proj.weight"], "alpha_pattern": {"q_proj.weight": 40}},
            0,
            False,
        ),
        ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}, 0, False),
    ],
)
def test_an_adapter_has_the_weights_of_pefts_merge(case, options, added_tokens, is_tied, tmp_path):
    theirs = adapted(case, tmp_path, added_tokens, **options)
    shutil.copy(tmp_path / "base/config.json", tmp_path / "adapter")  # As many training scripts do.
    ours = open_model(tmp_path / "adapter")
    found = {name: weight.read() for name, weight in ours.weights().items()}
    assert ours.config.model.tied_head == is_tied
    if is_tied:
        found["head.tokens.weight"] = found["embedding.tokens.weight"]
    assert_close(found, merged_weights(theirs, tmp_path / "merged"), 1e-6)


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"base_model_name_or_path": "/nowhere"}, "/nowhere is no Hugging Face model"),
        ({}, {"lora_alpha": "8"}, "needs numbers"),
        ({"target_modules": ["embed_tokens"]}, {}, "lora_embedding"),
        ({}, {"target_parameters": "experts"}, "needs a list of names"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(options, fields, message, tmp_path):
    adapted("llama-tied", tmp_path, **options)
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    with pytest.raises(mxla.InputError, match=message):
        mxla.load_model(tmp_path / "adapter")


@pytest.mark.exhaustive
def test_an_adapter_with_a_module_for_each_expert_is_a_model(tmp_path):
    """That is how PEFT saved them under transformers 4. It converts them as it loads them."""
    make("qwen3_moe", tmp_path / "base")
    shapes = {"gate_proj": (12, 24), "up_proj": (12, 24), "down_proj": (24, 12)}
    tensors, generator = {}, np.random.default_rng(0)
    for expert in range(6):
        for name, (outputs, inputs) in shapes.items():
            module = f"base_model.model.model.layers.0.mlp.experts.{expert}.{name}"
            tensors[f"{module}.lora_A.weight"] = 0.2 * generator.standard_normal((2, inputs), np.float32)
            tensors[f"{module}.lora_B.weight"] = 0.2 * generator.standard_normal((outputs, 2), np.float32)
    options = {"target_modules": [f"experts.{name}" for name in shapes]}
    options |= {"base_model_name_or_path": str(tmp_path / "base")}
    peft.LoraConfig(r=2, lora_alpha=3, **options).save_pretrained(tmp_path / "adapter")
    safetensors.numpy.save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    wanted = logits(peft.PeftModel.from_pretrained(opened(tmp_path / "base"), tmp_path / "adapter"), TOKENS)
    assert_same_logits(mxla.load_model(tmp_path / "adapter")(TOKENS), wanted)
    assert np.abs(logits(opened(tmp_path / "base"), TOKENS) - wanted).max() > 0.05


def test_an_adapter_on_the_hub_is_a_model(tmp_path, monkeypatch):
    adapted("llama", tmp_path, target_modules=["q_proj", "v_proj"])
    wanted = {name: weight.read() for name, weight in open_model(tmp_path / "adapter").weights().items()}
    file = tmp_path / "adapter/adapter_config.json"
    fields = json.loads(file.read_text()) | {"base_model_name_or_path": "someone/base", "revision": "older"}
    file.write_text(json.dumps(fields))

    def snapshot(name, revision, allow_patterns):
        assert (name, revision) in [("someone/adapter", None), ("someone/adapter", "main"), ("someone/base", "older")]
        folder = tmp_path / "cache" / name / (revision or "main")
        folder.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for path in (tmp_path / name.partition("/")[2]).glob(pattern):
                shutil.copy(path, folder)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    assert open_model("someone/adapter", config_only=True).config.model.layers == 2
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert_close({name: weight.read() for name, weight in open_model("someone/adapter").weights().items()}, wanted, 0)
