"""The processes of a job must build one program, and a second start must find it in the cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

LOWER = """
import hashlib, jax
from mxla.training.kernels import untried_kernels
from mxla.training.train_step import TrainStep
from tests.support import mesh, small
from tests.training.test_precision import ALL_BLOCKS, fp8
savers = {"precision.master": "remainder", "optimizer.name": "muon", "model.moe.z_loss": 0.01}
program = TrainStep(small(ALL_BLOCKS, fp8("delayed"), savers, mesh(fsdp=2, expert=2)), jax.devices(), None)
print(hashlib.sha256(program.lower_train(untried_kernels(program), 2).as_text().encode()).hexdigest())
"""


@pytest.mark.slow
def test_the_step_does_not_depend_on_the_order_of_pythons_sets():
    def lowered(seed):
        environment, root = os.environ | {"PYTHONHASHSEED": seed}, Path(__file__).parents[2]
        return subprocess.check_output([sys.executable, "-c", LOWER], env=environment, cwd=root)

    assert lowered("1") == lowered("2") != b""
