"""The new kind of block that docs/extending.md shows is planned, sharded and cached as that page says."""

import dataclasses
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import mxla
from mxla import InputError
from mxla.cluster.gpus import GPUS
from mxla.config import hybrid
from mxla.config.blocks import layers
from mxla.formats.huggingface.matching import match_architecture
from mxla.formats.loading import scanned_model_for
from mxla.inference.requests import Request
from mxla.layers import table
from mxla.models.building import architecture_of
from mxla.models.kernel_shapes import paged_shapes
from mxla.models.model import Model
from mxla.planning.search import Search
from mxla.sharding.layout import Layout
from mxla.sharding.sizes import check_model
from tests.inference.engines import assert_scored_as, engine_for, ids_of
from tests.support import assert_close, edgy_batch, mesh, raw_gradients, small

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"
MODEL = {"model.pattern": "C"}


@pytest.fixture(autouse=True)
def short_conv(monkeypatch):
    """Loads the page's two files as modules, and makes its three entries in the tables."""
    for path, source in re.findall(r"`(mxla/\S+)\.py`:\n\n```py\n(.*?)^```", PAGE.read_text(), re.M | re.S):
        module = types.ModuleType(path.replace("/", "."))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(source, PAGE.name, "exec"), vars(module))
    layer = sys.modules["mxla.layers.short_conv"]
    monkeypatch.setitem(hybrid.BLOCK_NAMES, "C", "short_conv")
    monkeypatch.setitem(layers.SPECS, "short_conv", layer.ShortConvSpec.of)
    monkeypatch.setitem(table.BLOCKS, layer.ShortConvSpec, layer.ShortConv)
    yield layer
    layers.layer_specs.cache_clear()
    layers.distinct_specs.cache_clear()


def test_it_is_counted_and_planned():
    config = small(MODEL)
    plan = mxla.plan(config.override({"parallel.tensor": 2}), gpus="2xH100")
    assert plan["parameters"] == scanned_model_for(config, {}, trains=False).parameters
    assert plan["flops_per_token"] == 6 * (2 * (3 * 24 * 24 + 3 * 24) + 257 * 24)
    assert plan["layouts"][0]["memory_parts_gib"]["activations"] > 0


def test_an_uneven_split_and_an_export_are_refused():
    with pytest.raises(InputError, match=r"model\.width=24 does not divide by parallel\.tensor=5"):
        check_model(small(MODEL).model, Layout(tensor=5))
    with pytest.raises(InputError, match=r"model\.pattern"):
        match_architecture(small({"model": {"pattern": "C*", "positions": "none"}}).model, None)


@pytest.mark.parametrize("pattern", ["W-*-", "*-W-", "W-W-"])
def test_a_second_kind_of_attention_counts_in_the_choice_of_kernels(pattern, monkeypatch):
    def wide(model):
        return dataclasses.replace(layers.SPECS["attention"](model), key_dim=320, value_dim=320)

    monkeypatch.setitem(hybrid.BLOCK_NAMES, "W", "wide")
    monkeypatch.setitem(layers.SPECS, "wide", wide)
    config = mxla.Config.load("llama3-8b", {"model": {"pattern": pattern, "layers": 4}, "kernels.attention": "pallas"})
    assert 320 in {shape.key_size for shape in paged_shapes(config.model, Layout(), "bfloat16")}
    with pytest.raises(InputError, match="pallas cannot run here: its heads have at most 256"):
        mxla.plan(config, gpus="8xH100")


def test_a_spec_without_a_layer_names_the_table(short_conv, monkeypatch):
    monkeypatch.delitem(table.BLOCKS, short_conv.ShortConvSpec)
    with pytest.raises(LookupError, match=r"ShortConvSpec .* layers/table\.py"):
        architecture_of(small(MODEL).model, Layout())


def test_its_name_stands_for_its_letter_in_a_pattern():
    by_name = small({"model.pattern": "short_conv"}).model
    assert layers.layer_specs(by_name) == layers.layer_specs(small(MODEL).model)


def test_context_parallelism_is_refused_and_not_planned_unless_the_spec_supports_it(short_conv, monkeypatch):
    config = small(MODEL, {"train.seq_len": 8192})
    split_sequences = Layout(context=2, cp_comm_type="ring")

    def planned_context_sizes():
        return {estimate.settings["parallel.context"] for estimate in Search(config, GPUS["H100"], ()).ranked(2)}

    architecture_of(config.model, split_sequences)
    assert planned_context_sizes() == {1, 2}

    monkeypatch.delattr(short_conv.ShortConvSpec, "supports_context_parallel")
    refusal = r"short_conv does not support parallel\.context=2\. Use parallel\.context=1 .* in ShortConvSpec"
    with pytest.raises(InputError, match=refusal):
        architecture_of(config.model, split_sequences)
    with pytest.raises(InputError, match=refusal):
        mxla.plan(config.override({"parallel.context": 2}), gpus="2xH100")
    assert planned_context_sizes() == {1}


@pytest.mark.slow
def test_its_gradients_do_not_depend_on_the_layout():
    config = small(MODEL, {"data.isolate_documents": True, "train.seq_len": 24})
    batch = edgy_batch(config)
    sharded = raw_gradients(config.override(mesh(tensor=2, context=2)), batch)
    assert_close(sharded, raw_gradients(config, batch), 2e-5)


@pytest.mark.slow
def test_cached_decoding_gives_the_logits_of_a_whole_pass():
    config = small(MODEL, mesh(tensor=2))
    sharded_model = scanned_model_for(config, {"parallel.": 1}, trains=False)
    weights = sharded_model.initialize(0)
    engine = engine_for(config, lambda unrolled: sharded_model.restacked(weights, unrolled), slots=1)
    generator = np.random.default_rng(0)
    prompts = [generator.integers(257, size=size).tolist() for size in (21, 1)]  # The second reuses the only slot.
    answers = engine.complete([Request(prompt, 24 - len(prompt), scores_prompt=True) for prompt in prompts])
    tokens = np.array([[*prompt, *ids_of(answer)] for prompt, answer in zip(prompts, answers, strict=True)])
    for answer, logits in zip(answers, np.asarray(Model(config, sharded_model, weights)(tokens)), strict=True):
        assert_scored_as(answer, logits)
