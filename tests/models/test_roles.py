"""A parameter's role, which decides weight decay and Muon, is one that the optimizer knows. Nothing is compiled."""

from typing import get_args

import jax.numpy as jnp
import pytest
from flax import nnx

import mxla
from mxla import InputError
from mxla.config.training import Role
from mxla.formats.loading import scanned_model_for
from mxla.layers import custom
from mxla.runtime.stacked_modules import AbstractModule, StackedModule
from mxla.sharding.layout import Layout
from tests.support import small


class Scale(nnx.Module):
    def __init__(self, shape, **metadata):
        self.weight = nnx.Param(jnp.ones(shape), **metadata)

    def __call__(self, x):
        return x * self.weight[...]


def role_of(shape, **metadata):
    definition = AbstractModule(lambda rngs: Scale(shape, **metadata))
    return StackedModule.of("scale", (0,), definition, Layout()).param_specs["scale.weight"].role


@pytest.mark.parametrize("role", get_args(Role))
def test_a_known_role_is_kept(role):
    assert role_of((2, 2), role=role) == role


def test_the_default_follows_the_number_of_dimensions():
    assert [role_of(shape) for shape in [(), (2,), (2, 2), (2, 2, 2)]] == ["bias", "bias", "matrix", "matrix"]


@pytest.mark.parametrize("role", ["matrx", "", None])
def test_an_unknown_role_is_refused(role):
    with pytest.raises(InputError, match=rf"scale\.weight has the unknown role {role!r}: use one of matrix, embedding"):
        role_of((2, 2), role=role)


def test_a_registered_module_may_use_the_word_for_its_own_ends(monkeypatch):
    monkeypatch.setattr(custom, "_factories", {})
    mxla.register_block("scale", lambda width: Scale((width,), role="gain"))
    param_specs = scanned_model_for(small({"model.pattern": "scale"}), {}, trains=False).param_specs
    assert {spec.role for key, spec in param_specs.items() if key.endswith("module.weight")} == {"bias"}
