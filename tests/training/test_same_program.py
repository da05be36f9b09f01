"""The processes of a job must build one program, and a second start must find it in the cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

LOWER = """
from tests.promises.test_programs import DELAYED_FP8, Case, digest, lower_training_step
blocks = {
    "model": {"layers": 4, "pattern": "M*-E", "kv_heads": 2, "mamba": {"head_size": 8, "groups": 2, "state": 4}},
    "model.moe": {"experts": 2, "shared_width": 8, "balance_loss": 0.01, "z_loss": 0.01},
}
savers = {"precision.master": "remainder", "optimizer.name": "muon"}
case = Case("tiny", blocks | DELAYED_FP8 | savers, {"fsdp": 2, "expert": 2})
print(digest(lower_training_step(case).as_text()))  # With its names, as the processes and the cache see it.
"""


@pytest.mark.slow
def test_the_step_does_not_depend_on_the_order_of_pythons_sets():
    def lowered(seed):
        environment, root = os.environ | {"PYTHONHASHSEED": seed}, Path(__file__).parents[2]
        return subprocess.check_output([sys.executable, "-c", LOWER], env=environment, cwd=root)

    assert lowered("1") == lowered("2") != b""
