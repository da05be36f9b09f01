"""Which weights `lora.targets` reach, in every kind of block and precision."""

import typing

import numpy as np
import pytest
from flax import nnx

import mxla
from mxla.checkpoint.source import weight_shapes
from mxla.config.lora_targets import ALL_LINEAR, chosen_targets, possible_targets
from mxla.config.training import LoraTarget
from mxla.layers.linear import Projection
from mxla.models.building import architecture_of
from mxla.runtime.stacked_modules import AbstractModule
from mxla.sharding.layout import Layout
from mxla.training.callbacks.startup_log import _frozen_weight_warnings
from tests.support import (
    assert_close,
    logical,
    mesh,
    recorder,
    set_weights,
    small,
    trainer_on,
    uneven_batch,
    weights,
)

MOE = {
    "model.moe": {"experts": 4, "top_k": 2, "width": 16, "shared_width": 16},
    "model.mlp_width": 48,
    "model.width": 32,
}
FP8 = {"precision.compute": "fp8"}


def adapted(folder, model, *layers):
    if not any(folder.iterdir()):
        trainer_on(small(model), out=folder).save()
    config = small(model, {"checkpoint.start_from": folder, "lora": {"rank": 2, "targets": ALL_LINEAR}}, *layers)
    return trainer_on(config, optimizer=recorder())


@pytest.mark.exhaustive
def test_every_name_reaches_a_weight_and_mxlas_four_reach_every_projection():
    names = {ALL_LINEAR}
    presets = [f"tiny{kind}" for kind in ("", "-deepseek", "-hybrid", "-deltanet", "-bert", "-t5", "-retro", "-llava")]
    models = [
        mxla.Config.load(
            name, {"model.vocab_size": 512, "model.max_positions": 64} if "bert" in name else {"model.vocab_size": 512}
        ).model
        for name in presets
    ]
    models += [small(MOE, {"model.activation": "gelu", "model.moe": {"latent_width": 8, "shared_gate": True}}).model]
    for model in models:
        for name, shape in weight_shapes(model).items():
            names.update(*(target.names for target in possible_targets(name, shape, model)))
        for stack in (stack for group in architecture_of(model, Layout()).scan_groups for stack in group):
            for path, node in nnx.iter_graph(AbstractModule(stack.build).abstract):
                if isinstance(node, Projection) and stack.name != "projector":
                    name = ".".join([stack.name, *path, "weight"])
                    assert chosen_targets(name, node.weight.shape, model, ["qkv", "out", "up", "down"]), name
    assert names == set(typing.get_args(LoraTarget))


def test_names_that_overlap_are_refused_and_one_that_reaches_nothing_is_reported(tmp_path):
    with pytest.raises(mxla.InputError, match="qkv and v_proj, which adapt the same outputs"):
        adapted(tmp_path, {}, {"lora.targets": "v_proj,qkv"})
    trainer = adapted(tmp_path, {}, {"lora.targets": "v_proj, q_b_proj"})
    assert list(_frozen_weight_warnings(trainer.train_step)) == ["this model has no q_b_proj, which lora.targets names"]
    with pytest.raises(mxla.InputError, match=r"lora\.targets.*q_proj"):
        small({"lora": {"rank": 2, "targets": "query_proj"}})


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", [{}, {"precision.compute": "bfloat16"}, FP8], ids=str)
def test_adapters_of_zeros_give_exactly_the_base(settings, tmp_path):
    trainer = adapted(tmp_path, MOE, settings)
    set_weights(trainer, {name: 0 * x if ".adapter." in name else x for name, x in weights(trainer).items()})
    base = trainer_on(small(MOE, settings, {"checkpoint.start_from": tmp_path}))
    batch = uneven_batch(base.config)
    assert trainer.evaluate([batch]) == base.evaluate([batch])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layout",
    [
        mesh(data=2, tensor=2, sequence=False, expert=2),
        mesh(fsdp=4, expert=2, expert_overlap=2),
        mesh(pipeline=2, data=2, expert=2, pipeline_schedule="zero_bubble") | {"train.micro_batch_size": 2},
        mesh(data=4, expert=4, expert_buffer=1.0),
    ],
    ids=str,
)
def test_the_adapters_gradients_do_not_depend_on_the_layout(layout, tmp_path):
    assert_close(gradients(tmp_path, layout), gradients(tmp_path), 2e-5)


def gradients(folder, *layers):
    trainer = adapted(folder, MOE, *layers)
    arrays, generator = weights(trainer), np.random.default_rng(0)
    for name in sorted(name for name in arrays if name.endswith(".b")):
        arrays[name] = 0.05 * generator.standard_normal(arrays[name].shape, np.float32)
    set_weights(trainer, arrays)
    assert not trainer.step()["skipped"]
    return logical(trainer, trainer.state.optimizer)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [{}, mesh(fsdp=2, tensor=2, expert=2)], ids=str)
def test_in_fp8_the_adapters_gradients_point_where_those_in_float32_do(layout, tmp_path):
    settings = {"model.moe.top_k": 4}  # Rounding then changes no routing choice.
    found, wanted = gradients(tmp_path, settings, FP8, layout), gradients(tmp_path, settings)
    for name, gradient in wanted.items():
        cosine = np.vdot(found[name], gradient) / np.linalg.norm(found[name]) / np.linalg.norm(gradient)
        assert cosine > 0.9, name
        assert np.linalg.norm(found[name]) == pytest.approx(np.linalg.norm(gradient), rel=0.25), name


@pytest.mark.exhaustive
def test_the_planner_counts_the_adapters_that_are_built(tmp_path):
    trainer = adapted(tmp_path, MOE)
    built = sum(array.size for name, array in weights(trainer).items() if ".adapter." in name)
    assert mxla.plan(trainer.config, gpus="1xH100")["layouts"][0]["memory_parts_gib"]["gradients"] * 2**30 == 4 * built


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", ["tiny-t5", "tiny-hybrid"])
def test_merged_adapters_compute_what_live_ones_do(preset, tmp_path):
    config = mxla.Config.load(preset, mesh() | {"model.vocab_size": 512})
    mxla.Trainer(config, batches=[], out=tmp_path / "base").save()
    config = config.override({"checkpoint.start_from": tmp_path / "base", "lora": {"rank": 2, "targets": ALL_LINEAR}})
    trainer = mxla.Trainer(config.override(mesh(tensor=2)), batches=[], out=tmp_path / "run")
    arrays, generator = weights(trainer), np.random.default_rng(0)
    for name in sorted(name for name in arrays if name.endswith(".b")):
        arrays[name] = 0.1 * generator.standard_normal(arrays[name].shape, np.float32)
    set_weights(trainer, arrays)
    trainer.save()
    tokens = [[5, 9, 200, 7]]
    others = {"encoder_tokens": np.array([[3, 4, 5, 6]])} if config.model.encoder else {}
    live = np.asarray(trainer.model(tokens, **others))
    np.testing.assert_allclose(mxla.load_model(tmp_path / "run")(tokens, **others), live, atol=1e-4)
    assert np.abs(mxla.load_model(tmp_path / "base")(tokens, **others) - live).max() > 0.05
