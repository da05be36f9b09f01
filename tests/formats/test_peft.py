"""Adapters give the same logits in mxla and in PEFT, in both directions."""

import json

import numpy as np
import peft
import pytest
import torch

import mxla
from mxla.api.exporting import export_model
from tests.pretrained import logits, make, opened
from tests.support import exhaustive, mesh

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
    with pytest.raises(mxla.InputError, match=r"another model\."):
        export_model(
            tmp_path / "run", tmp_path / "other", form="peft", overrides={"checkpoint.start_from": tmp_path / "wrong"}
        )


def adapted(case, folder, **options):
    make(case, folder / "base")
    torch.manual_seed(0)
    theirs = peft.get_peft_model(opened(folder / "base"), peft.LoraConfig(r=2, lora_alpha=3, **options)).eval()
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
    ],
)
def test_an_adapter_of_pefts_is_a_model(case, options, tmp_path):
    wanted = logits(adapted(case, tmp_path, **options), TOKENS)
    np.testing.assert_allclose(mxla.load_model(tmp_path / "adapter")(TOKENS), wanted, atol=1e-4)
    assert np.abs(logits(opened(tmp_path / "base"), TOKENS) - wanted).max() > 0.05


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"base_model_name_or_path": "/nowhere"}, "/nowhere is no Hugging Face model"),
        ({}, {"lora_alpha": "8"}, "needs numbers"),
        ({"modules_to_save": ["lm_head"]}, {}, "differs from"),
        ({"target_modules": ["embed_tokens"]}, {}, "lora_embedding"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(options, fields, message, tmp_path):
    adapted("llama-tied", tmp_path, **options)
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    with pytest.raises(mxla.InputError, match=message):
        mxla.load_model(tmp_path / "adapter")
