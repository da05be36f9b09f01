"""By default, gradients are summed in float32: over microbatches, over the uses of a weight, and between devices."""

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from mxla.training.kernels import untried_kernels
from mxla.training.train_step import TrainStep
from tests.support import GPT, mesh, raw_gradients, small, uneven_batch

BF16 = {"precision.compute": "bfloat16", "train.micro_batch_size": 1}
SUMS = {"psum", "reduce_scatter"}


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def types_of_sums(config, monkeypatch):
    """Of those that `ParamSpec` makes, which are the weights' gradients', by the axes that they cross."""
    monkeypatch.setattr(TrainStep, "_lower", lambda _, step, *arguments: (step, arguments))
    program = TrainStep(config, jax.devices())
    step, arguments = program.lower_train(untried_kernels(program), program.microbatches)
    with jax.set_mesh(program.mesh):
        jaxpr = step.trace(*arguments).jaxpr.jaxpr
    found = {}
    for equation in equations(jaxpr):
        if equation.primitive.name not in SUMS:
            continue
        frames = {frame.function_name for frame in equation.source_info.traceback.frames}
        if frames & {"ParamSpec.scatter", "ParamSpec.sum_copies"}:
            for axis in equation.params.get("axes") or equation.params["axis_name"]:
                found.setdefault(axis, set()).update(x.aval.dtype.name for x in equation.invars)
    return found, set(program.layout.active_axes(program.mesh.axis_names))


@pytest.mark.parametrize(
    "layout",
    [
        {"fsdp": 2, "tensor": 2, "context": 2},
        {"data": 4, "sites": 2, "pipeline": 2, "expert": 2},
    ],
    ids=str,
)
def test_every_axis_sums_gradients_in_float32(layout, monkeypatch):
    model = {"model.moe.experts": 4} if "expert" in layout else {}
    found, axes = types_of_sums(small(GPT, BF16, model, mesh(**layout)), monkeypatch)
    assert found == {axis: {"float32"} for axis in axes}


def test_null_sums_them_in_the_type_of_the_activations(monkeypatch):
    found, _ = types_of_sums(small(BF16, mesh(fsdp=2), {"model.layers": 1, "precision.reduce": None}), monkeypatch)
    assert set().union(*found.values()) == {"bfloat16"}


def test_bfloat16_steps_give_one_devices_gradients_to_the_rounding_of_float32():
    """Each row is a microbatch on both sides, so only the order of the sums differs."""
    settings = GPT, BF16, {"model.layers": 1, "train.batch_size": 8}
    batch = uneven_batch(small(*settings))
    alone, together = (raw_gradients(small(*settings, layout), batch) for layout in ({}, mesh(data=2, fsdp=2)))
    for name, wanted in alone.items():
        assert np.linalg.norm(together[name] - wanted) <= 1e-6 * np.linalg.norm(wanted), name
