"""Each family has one answer, whatever the layout."""

import functools

import numpy as np
import pytest

from mxla.errors import InputError
from mxla.training.batches import validate_and_fill_batch
from tests.families.cases import FAMILIES, batch_of, config_of
from tests.support import assert_close, exhaustive, mesh, raw_gradients

ALL_THREE = {"data": 2, "fsdp": 2, "tensor": 2}
STAGED = {"pipeline": 2, "tensor": 2, "fsdp": 2}
SPLIT_TILES = {"data": 2, "tensor": 4, "vision_tensor": 2}
LAYOUTS = [{"data": 4}, {"fsdp": 4}, {"tensor": 4}, {"tensor": 2, "sequence": False}, {"pipeline": 2}]
INTERLEAVED = {"pipeline": 2, "pipeline_chunks": 2, "pipeline_schedule": "zero_bubble"}
CASES = [
    ("bert", ALL_THREE, False),
    ("t5", STAGED, False),
    exhaustive("retro", {"fsdp": 2, "tensor": 2}, False),
    ("vision", STAGED | {"vision_tensor": 1}, False),
    *(exhaustive(family, ALL_THREE, True) for family in FAMILIES),
    *(exhaustive(family, layout, False) for family in FAMILIES for layout in LAYOUTS),
    *(exhaustive(family, INTERLEAVED, False) for family in ("t5", "vision")),
    *(exhaustive(family, {"context": 2, "tensor": 2}, False) for family in ("bert", "vision")),
    exhaustive("t5", {"pipeline": 4, "data": 2}, True),
    exhaustive("vision", SPLIT_TILES, False),
]


def gradients(family, *settings, dropout=False):
    config = config_of(family, *settings, dropout=dropout)
    return raw_gradients(config, batch_of(config))


@functools.cache
def on_one_device(family, dropout):
    found = gradients(family, dropout=dropout)
    idle = [name for name, x in found.items() if not np.abs(x).max() > 1e-7]
    assert all(name.endswith("k_norm.bias") for name in idle)  # It moves all of a query's scores alike.
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout", "dropout"), CASES, ids=str)
def test_gradients_do_not_depend_on_the_layout(family, layout, dropout):
    found = gradients(family, mesh(**layout), {"train.micro_batch_size": 2}, dropout=dropout)
    assert_close(found, on_one_device(family, dropout), 2e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_do_not_depend_on_recomputation_or_scanning(family):
    assert_close(
        gradients(family, {"train": {"recompute": "full", "scan_layers": False}}), on_one_device(family, False), 2e-5
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "decoder", [{"moe.experts": 4}, {"pattern": "M*", "mamba": {"head_size": 6, "groups": 4}}], ids=str
)
def test_any_decoder_can_see(decoder):
    layout = SPLIT_TILES | ({"expert": 4} if "moe.experts" in decoder else {})
    assert_close(gradients("vision", {"model": decoder}, mesh(**layout)), gradients("vision", {"model": decoder}), 2e-5)


@pytest.mark.parametrize(
    ("family", "frozen", "layout", "trained"),
    [
        ("vision", ["encoder", "decoder"], {}, "projector."),
        exhaustive("vision", ["encoder", "decoder"], {"pipeline": 2}, "projector."),
        exhaustive("vision", ["projector", "decoder"], {}, "vision."),
        exhaustive("retro", ["decoder", "cross_attention"], {}, "encoder."),
    ],
    ids=str,
)
def test_a_frozen_part_has_no_gradient_and_changes_no_other(family, frozen, layout, trained):
    found = gradients(family, {"train.frozen": frozen}, mesh(**layout))
    wanted = {name: x for name, x in on_one_device(family, False).items() if name.startswith((trained, "loss"))}
    assert found.pop("grad_norm") < on_one_device(family, False)["grad_norm"]
    assert_close(found, wanted, 2e-5)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("bert", lambda x: x.pop("labels"), "BERT's batch needs `labels`"),
        ("bert", lambda x: x["token_types"].fill(3), "token_types hold 3 at row 0.*model.bert.token_types"),
        ("bert", lambda x: x.update(padding=x["tokens"] % 2), "padding is true between real tokens"),
        ("bert", lambda x: x["swapped"].fill(2), "swapped must be 0 or 1"),
        ("t5", lambda x: x.pop("encoder_tokens"), r"needs `encoder_tokens`.*\(24, 28\)"),
        ("t5", lambda x: x["encoder_tokens"].fill(257), "encoder_tokens hold 257"),
        ("t5", lambda x: x.update(images=x["tokens"]), "may have .*encoder_padding, but this one has"),
        ("retro", lambda x: x.update(neighbours=x["neighbours"][:, :, :2]), r"needs \(24, 5, 3, 8\)"),
        ("vision", lambda x: x.update(images=x["images"] / 255), "give their uint8 pixels"),
        ("vision", lambda x: x["tokens"][0, :5].fill(256), "Row 0 has 5 image tokens, which do not match"),
        ("vision", lambda x: x["tokens"][0].fill(256), "Row 0 has 20 image tokens, which do not match"),
    ],
)
def test_a_wrong_batch_is_refused(family, change, message):
    change(batch := batch_of(config := config_of(family)))
    with pytest.raises(InputError, match=message):
        validate_and_fill_batch(batch, config, 24)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("compute", "error"), [("bfloat16", 0.1), ("float16", 0.02), ("fp8", 0.7)])
def test_narrow_types_give_nearly_the_same_gradient(family, compute, error):
    scale = {"precision.loss_scale.initial": 64} if compute == "float16" else {}
    found, wanted = (
        gradients(family, {"precision.compute": compute}, scale, mesh(tensor=2)),
        on_one_device(family, False),
    )
    assert 0 < np.sqrt(sum(np.sum((found[name] - x) ** 2) for name, x in wanted.items())) < error * wanted["grad_norm"]
