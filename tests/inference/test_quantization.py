"""Quantized exports, read by compressed-tensors through transformers."""

import json
import math
import re

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import mxla
from mxla import InputError
from mxla.api.exporting import export_model
from mxla.inference.calibration import _scales
from tests.commands import mxla_command
from tests.data.files import as_lines, byte_pairs, write
from tests.pretrained import make, opened
from tests.support import mesh

TEXT = " ".join(f"{n} times {n} is {n * n}, thanks." for n in range(9))
IDS = byte_pairs().encode(TEXT).ids
SETTINGS = {"train.seq_len": 32, "data.add_end": False}


def windows(ids, length, held_out):
    """Every third is held out, from the second on."""
    starts = range(0, len(ids) - 1, length)
    return [
        torch.tensor([ids[start : start + length + 1]]) for n, start in enumerate(starts) if (n % 3 == 1) == held_out
    ]


@torch.no_grad()
def perplexity(model, rows):
    losses = [torch.nn.functional.cross_entropy(model(x[:, :-1]).logits[0], x[0, 1:], reduction="none") for x in rows]
    return torch.cat(losses).mean().exp().item()


def exported(case, kind, folder):
    before = make(case, folder / "in")
    paths = write(folder, {"a.txt": TEXT})
    return before, export_model(folder / "in", folder / "out", quantize=kind, paths=paths, overrides=SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("llama-tied", "fp8"),
        ("qwen2_moe", "int8"),
        ("deepseek_v3", "int8"),
        ("nemotron_h", "fp8"),
        ("mamba2", "int8"),
        ("nemotron_h-experts", "int8"),
    ],
)
def test_the_formats_library_loads_the_export_and_finds_the_reported_perplexity(case, kind, tmp_path):
    (before, report), rows = exported(case, kind, tmp_path), windows(IDS, 32, True)
    assert report["perplexity_before"] == pytest.approx(perplexity(before, rows), rel=1e-5)
    assert report["perplexity_after"] == pytest.approx(perplexity(opened(tmp_path / "out"), rows), rel=1e-5)
    assert 5e-5 < abs(math.log(report["perplexity_after"] / report["perplexity_before"])) < 0.1


def test_each_experts_inputs_are_rounded_to_fp8_by_token(tmp_path):
    """transformers fuses the experts and leaves their inputs whole, so this rounds them."""
    _, report = exported("qwen2_moe", "fp8", tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "out/model.safetensors")

    def linear(x, name):
        weight, scale = (stored[f"{name}_proj.{part}"].float() for part in ("weight", "weight_scale"))
        step = x.abs().amax(1, True) / 448
        return (x / step).clamp(-448, 448).to(torch.float8_e4m3fn).float() * step @ (weight * scale).T

    def expert(x, name):
        return linear(torch.nn.functional.silu(linear(x, f"{name}.gate")) * linear(x, f"{name}.up"), f"{name}.down")

    after = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="float32")

    def mixture(_, inputs, output):
        x, chosen, gates = inputs
        return sum(
            (gates * (chosen == n)).sum(1, True) * expert(x, f"model.layers.1.mlp.experts.{n}") for n in range(6)
        )

    after.model.layers[1].mlp.experts.register_forward_hook(mixture)
    assert report["perplexity_after"] == pytest.approx(perplexity(after, windows(IDS, 32, True)), rel=1e-5)
    whole = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignore"]
    assert whole == ["lm_head", "model.layers.1.mlp.gate", "model.layers.1.mlp.shared_expert_gate"]


@pytest.mark.parametrize(("kind", "largest"), [("int8", 127), ("fp8", 448)])
def test_scales_serve_the_inputs_that_are_large_and_survive_the_exports_type(kind, largest):
    generator = np.random.default_rng(0)
    weight, squares = generator.normal(size=(200, 50)).astype(np.float32), np.r_[[1e4] * 3, [1] * 197]
    weight[:, 0] = 0

    def error(scale):
        x = np.clip(weight / scale, -largest, largest)
        return (
            squares @ ((x.round() if kind == "int8" else x.astype("float8_e4m3fn").astype(float)) * scale - weight) ** 2
        )

    scale = np.asarray(_scales(weight, squares, kind, "bfloat16"))
    ours, plain = error(scale), error(np.maximum(np.abs(weight).max(axis=0) / largest, 1e-9))
    assert ours[0] == 0 and ours.sum() < 0.7 * plain.sum() and (scale.astype("bfloat16") == scale).all()


def test_the_command_calibrates_on_a_runs_own_data(tmp_path, corpus):
    settings = {"train.steps": 1, "train.seq_len": 16, "train.batch_size": 8, "eval.every": 0, "model.layers": 1}
    run = mxla.train(model="tiny", data=corpus, out=tmp_path / "run", overrides=settings | mesh())
    result = mxla_command(
        "export", run.path, tmp_path / "out", "--quantize", "int8", "--samples", 7, "--dtype", "bfloat16"
    )
    assert re.fullmatch(r"perplexity [\d.]+ before, [\d.]+ after \([-+]0\.\d\d%, on 32 tokens\)\n", result.stdout), (
        result.stderr
    )
    assert opened(tmp_path / "out").config.quantization_config.is_quantization_compressed


def test_calibration_truncates_a_long_conversation_unless_told_otherwise(tmp_path, monkeypatch):
    def calibrate(*_, samples, **__):
        raise StopAtCalibrationError(int(samples[0]["loss_mask"].sum()))

    class StopAtCalibrationError(Exception):
        pass

    monkeypatch.setattr("mxla.inference.quantizer.calibrate", calibrate)
    make("llama", tmp_path / "in")
    paths = write(tmp_path, {"a.jsonl": as_lines([{"prompt": "Hello", "completion": TEXT * 9}])})
    with pytest.raises(StopAtCalibrationError, match=r"^[1-9]"):
        export_model(tmp_path / "in", tmp_path / "out", quantize="fp8", paths=paths)
    with pytest.raises(InputError, match="not fit"):
        export_model(tmp_path / "in", tmp_path / "out", quantize="fp8", paths=paths, overrides=["data.overlong=refuse"])


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        ("gpt2", {"quantize": "fp8"}, "no linear layers"),
        ("llama", {"paths": ["demo"]}, "need --quantize"),
        ("llama", {"overrides": ["train.seq_len=8"]}, "no effect"),
        ("llama", {"quantize": "fp8", "paths": ["demo"], "overrides": ["data.paths=mock"]}, "leave one out"),
        ("llama", {"quantize": "int8", "paths": ["missing.txt"]}, "missing.txt"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(case, options, message, tmp_path):
    make(case, tmp_path / "in")
    with pytest.raises(InputError, match=message):
        export_model(tmp_path / "in", tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
