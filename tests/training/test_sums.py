"""No long sum of a bfloat16 step runs in bfloat16, as a GPU's would if the program asked for that."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxla import Config
from mxla.config.vocabulary import resolve_model_sizes
from mxla.kernels.select import select_without_trial
from mxla.layers.router import project
from mxla.training.train_step import TrainStep
from tests.models.test_specs import VARIANTS
from tests.support import exhaustive_except

PRESETS = ("tiny-deltanet", "tiny-t5", "tiny-bert", "gpt-oss-20b", "gemma3-12b", "olmo3-7b", "gpt2-124m")
CASES = VARIANTS | {name: (name, {}) for name in PRESETS}
MOST_TERMS = 8  # Such as the query heads that share a key.


def long_sums_in_bfloat16(text):
    """Each reduction of more than a few terms, and each scatter that adds."""
    sums = re.findall(r"applies stablehlo.add across dimensions = \[(.*?)\] : \(tensor<([\dx]+)xbf16>", text)
    long = [x for x in sums if math.prod(int(x[1].split("x")[int(n)]) for n in x[0].split(",")) > MOST_TERMS]
    scatters = re.findall(r"scatter.*unique_indices = false.*\n.*\n.*add .*tensor<bf16>.*\n.*\n *}\) : (.*)", text)
    return long + scatters


@pytest.mark.parametrize("case", exhaustive_except(CASES, "hybrid-with-every-option"))
def test_no_gradient_is_summed_over_the_tokens_in_bfloat16(case):
    preset, settings = CASES[case]
    one_device = {"parallel": {"data": 1, "fsdp": 1, "expert": 1, "tensor": 1}, "train.scan_layers": True}
    config = Config.load(preset, {"model": settings, "precision.compute": "bfloat16"}).override(one_device)
    if config.model.vision:
        config = config.override({"model.vision.image_token": 256})
    step = TrainStep(resolve_model_sizes(config, 257), jax.devices()[:1])
    kernels = select_without_trial(step.kernel_shapes, dict.fromkeys(step.kernel_shapes, "xla"), step.target)
    assert long_sums_in_bfloat16(step.lower_train(kernels, 1).as_text()) == []


def test_the_search_finds_a_plain_bias_and_a_plain_lookup():
    def total(bias, table):
        return (table[np.arange(64) % 3] + bias).astype(jnp.float32).sum()

    lowered = jax.jit(jax.grad(total, (0, 1))).lower(jnp.ones(4, jnp.bfloat16), jnp.ones((3, 4), jnp.bfloat16))
    assert len(long_sums_in_bfloat16(lowered.as_text())) == 2


def test_the_routers_gradients_are_those_of_float32_rounded_once():
    generator = np.random.default_rng(0)
    x, weight = (jnp.asarray(generator.normal(size=shape), jnp.bfloat16) for shape in ((2, 50, 16), (16, 8)))
    cotangent = generator.normal(size=(2, 50, 8)).astype(np.float32)
    found = jax.jit(lambda *given: jax.vjp(project, *given)[1](cotangent))(x, weight)
    x, weight = np.asarray(x, float), np.asarray(weight, float)
    for ours, exact in zip(found, (cotangent @ weight.T, np.einsum("bsd,bse->de", x, cotangent)), strict=True):
        np.testing.assert_allclose(np.asarray(ours, float), exact, rtol=2**-8, atol=2e-4)
