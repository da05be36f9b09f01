"""A train step with the fusions' kernels, interpreted, has the gradients of plain JAX on one device."""

import jax
import pytest

from mxla import Config
from mxla.errors import InputError
from mxla.models.model import prediction_kernels
from mxla.training.train_step import TrainStep
from tests.families.cases import FAMILIES, batch_of, config_of
from tests.support import DROPOUT, GPT, assert_close, exhaustive, mesh, raw_gradients, small

QWEN = {"model": {"layers": 2, "head_size": 32, "qk_norm": True, "zero_centered_norm": True}}
MIXED = {"model": {"moe": {"experts": 4, "top_k": 2}, "mtp_layers": 1}}
ZERO_BUBBLE = {"parallel": {"data": 1, "pipeline": 2, "pipeline_schedule": "zero_bubble"}}
ONE_MICROBATCH = {"train": {"batch_size": 4, "micro_batch_size": 4}}


def pallas(*names):
    return {"kernels": dict.fromkeys(names, "pallas")}


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ([QWEN], [pallas("norm", "qk_norm", "loss"), mesh(fsdp=2), {"train.scan_layers": True}]),
        ([GPT, {"model.layers": 1}, ONE_MICROBATCH], [pallas("norm", "mlp", "loss")]),
        exhaustive([QWEN, MIXED], [pallas("norm", "qk_norm", "loss"), {"train.recompute": "full"}]),
        exhaustive([QWEN], [pallas("norm", "qk_norm", "loss"), mesh(context=2)]),
        exhaustive([QWEN], [pallas("norm", "qk_norm", "mlp", "loss"), ZERO_BUBBLE]),
        exhaustive([QWEN, ONE_MICROBATCH], [pallas("norm", "qk_norm", "mlp"), mesh(tensor=2, tensor_overlap=2)]),
        exhaustive([GPT, DROPOUT], [pallas("norm", "loss")]),
    ],
    ids=["fsdp", "gpt", "experts", "context", "zero_bubble", "tensor", "dropout"],
)
def test_the_fusions_give_the_gradients_of_plain_jax(model, changes):
    assert_close(raw_gradients(small(*model, *changes)), raw_gradients(small(*model)), 2e-5)


def test_a_model_called_on_its_own_gets_the_fusions_that_are_asked_for():
    config = small(QWEN, pallas("norm", "qk_norm"))
    kernels = prediction_kernels(config, TrainStep(config, jax.devices()).unstaged, packed=False)
    assert (kernels.norm, kernels.qk_norm, kernels.mlp) == ("pallas", "pallas", "xla")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_the_other_families_get_the_same_gradients(family):
    config = config_of(family)
    found = raw_gradients(config.override(pallas("norm", "loss")), batch_of(config))
    assert_close(found, raw_gradients(config, batch_of(config)), 2e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernels.qk_norm": "pallas"}, "kernels.qk_norm has no effect without model.qk_norm"),
        ({"kernels.mlp": "xla", "model": {"layers": 1, "pattern": "*"}}, "kernels.mlp has no effect without a dense"),
    ],
)
def test_a_kernel_for_what_the_model_lacks_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Config.load("tiny", settings)
