"""A step of decoding, compiled for H100s."""

import math
import re

import jax
import pytest

from mxla import Config, InputError
from mxla.formats import loading
from mxla.inference import building, step
from mxla.planning.aot_compile import described_gpus
from mxla.runtime.xla_options import decoding_options
from tests.support import exhaustive, needs_cuda_wheels

pytestmark = needs_cuda_wheels
SMALLER = {
    "llama3.2-1b": {"model.layers": 2},
    "deepseek-v3": {"model.layers": 1, "model.moe.dense_layers": 0, "model.moe.experts": 32, "parallel.tensor": 8},
    "nemotron-h-8b": {"model.layers": 3, "model.pattern": "M*-", "parallel.tensor": 2},
}


def decode_step_for(config, monkeypatch, length=8192, tokens=None):
    monkeypatch.setattr(loading, "find_devices", lambda local: described_gpus(config.parallel.tensor))
    monkeypatch.setattr(building, "memory_limit", lambda devices: 72 * 2**30)
    sharded_model = loading.scanned_model_for(config, {"parallel.": 1}, trains=False, scan=False)
    kernels = building.kernels_for(config, sharded_model, trial=False)
    return building.build_decode_step(
        sharded_model, kernels, building.limits_for(config, kernels.target, length), tokens
    )


@pytest.mark.parametrize(
    ("preset", "shape"),
    [
        ("llama3.2-1b", (1, 1)),
        ("nemotron-h-8b", (16, 1)),
        *(exhaustive(preset, (16, tokens)) for preset in ("llama3.2-1b", "deepseek-v3") for tokens in (1, 5)),
    ],
)
def test_a_step_is_one_cuda_graph_that_copies_neither_cache_nor_weights(preset, shape, tmp_path, monkeypatch):
    options = {"xla_dump_to": str(tmp_path)}
    monkeypatch.setattr(step, "decoding_options", lambda target: decoding_options(target) | options)
    decode_step = decode_step_for(Config.load(preset, SMALLER[preset]), monkeypatch)
    with jax._src.config.enable_compilation_cache(False):  # Or nothing would be dumped.
        compiled = decode_step.compile(decode_step.sharded_model.abstract(), *shape).program
    (thunks,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (\w+)", thunks.read_text(), re.MULTILINE) == ["kCommandBuffer"]
    sizes = compiled.memory_analysis()
    kernel = "one_token_attention" if shape[1] == 1 and preset != "deepseek-v3" else "mosaic_gpu"
    assert decode_step.kernels.attention == "pallas" and kernel in compiled.as_text()
    assert sizes.output_size_in_bytes - sizes.alias_size_in_bytes < 2**16
    logit_bytes = 4 * math.prod(shape) * decode_step.limits.vocabulary  # With drafts, each position has its logits.
    assert sizes.temp_size_in_bytes < max(2**27, 6 * logit_bytes)


def test_the_cache_takes_the_memory_that_is_left_and_a_model_that_cannot_fit_is_refused(monkeypatch):
    limits = decode_step_for(Config.load("llama3-8b"), monkeypatch).limits
    assert 52 < limits.pages * limits.page * 32 * 8 * 128 * 2 * 2 / 2**30 < 72 - 15 - 2 and len(limits.shapes) == 8
    windowed = decode_step_for(Config.load("mistral-7b", {"model.window": 1024}), monkeypatch, 2**17).limits
    assert (windowed.length, windowed.pages) == (2**17, 64 * 25)
    with pytest.raises(InputError, match=r"needs 13\d GiB.*Raise parallel.tensor"):
        decode_step_for(Config.load("llama3-70b", {"parallel": {"tensor": 1, "pipeline": 1}}), monkeypatch)
