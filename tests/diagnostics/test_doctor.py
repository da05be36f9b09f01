"""`mxla doctor --cluster` notices a wrong gradient."""

import jax
import numpy as np
import pytest

from mxla.config.hybrid import DeltaNetConfig, MambaConfig
from mxla.config.machine import KernelsConfig
from mxla.diagnostics import cluster_check
from mxla.kernels.target import Target
from mxla.runtime.param_specs import ParamSpec
from mxla.training.kernels import untried_kernels
from mxla.training.train_step import TrainStep
from tests.support import exhaustive


def test_a_gradient_of_the_wrong_scale_is_a_problem(monkeypatch):
    _, config, plain = next(cluster_check.cases(8, Target()))
    one_block = {"model": {"layers": 1, "pattern": "-", "moe": None, "mamba": MambaConfig().model_dump()}}
    one_block["model"]["deltanet"] = DeltaNetConfig().model_dump()
    one_block["kernels"] = KernelsConfig().model_dump()

    def cases(count, target):
        case = config.override(one_block), plain.override(one_block)
        yield "right", *case
        monkeypatch.setattr(ParamSpec, "sum_copies", lambda slot, gradient, wire: 2 * gradient)
        yield "wrong", *case

    monkeypatch.setattr(cluster_check, "cases", cases)
    findings = cluster_check.cluster_findings(cluster_check.join_for_checks())
    found = {subject: (ok, detail) for subject, ok, detail in findings}
    assert found["right"][0] and not found["wrong"][0] and "reduce-scatter" in found["GB/s among 8"][1]


def test_every_case_is_a_valid_layout_on_any_number_of_devices():
    for count in (3, 8):
        for _, config, _ in cluster_check.cases(count, Target()):
            program = TrainStep(config, jax.devices()[:count])
            assert program.layout.size() == count and untried_kernels(program).attention == "xla"


@pytest.mark.parametrize("count", [2, exhaustive(3), exhaustive(4)])
def test_in_bfloat16_the_decays_gradients_are_far_from_their_rounding(count):
    job = cluster_check.join_for_checks()
    case = next(case for case in cluster_check.cases(count, Target()) if case.name == "xla mamba")
    expected = cluster_check._gradients(case.reference, jax.devices()[:1], job)
    actual = cluster_check._gradients(case.config, jax.devices()[:count], job)
    decays = [name for name in expected if name.endswith(("a_log", "dt_bias"))]
    errors = [np.linalg.norm(actual[name] - expected[name]) / np.linalg.norm(expected[name]) for name in decays]
    assert len(errors) == 4 and max(errors) < 0.03
