"""Rewrites tests/reference/data/releases with what other releases of Megatron Core and Megatron Bridge compute.

python -m tests.megatron.record

The tests' own environment holds one release, so this installs each of the others into a temporary folder.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.megatron.jobs import RELEASES, saved, token_files

CORE_12, CORE_21 = "megatron-core==0.12.3", "megatron-core==0.21.0 emerging-optimizers==0.3.0"
BRIDGES = {
    "0.3.0": "omegaconf antlr4-python3-runtime==4.9.3",
    "0.8.0": f"omegaconf antlr4-python3-runtime==4.9.3 {CORE_21}",
}
MUON = {"optimizer": "muon", "muon_momentum": 0.9, "muon_fp32_matmul_prec": "highest"}
# The release and the `Job` of distributed_peer.py.
JOBS = {
    "model_space": (CORE_12, {"tensor": 2, "forms": ["fully_sharded_model_space"]}),
    "muon": (CORE_21, {"data": 1, "distributed": False, "forms": ["dp_reshardable"], "optimizer": MUON}),
    "layer_wise_muon": (CORE_21, {"dtype": "bfloat16", "forms": ["dp_reshardable"], "optimizer": MUON}),
}


def run(packages, module, *arguments, work):
    target = work / packages.replace(" ", "+")
    if not target.exists():
        uv = Path(sys.executable).with_name("uv")
        install = [uv, "pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", target]
        subprocess.run([*install, *packages.split()], check=True)
    path = os.pathsep.join([str(target), str(Path(__file__).parents[2])])
    command = [sys.executable, "-m", f"tests.megatron.{module}", *arguments]
    subprocess.run(command, check=True, cwd=work, env=os.environ | {"PYTHONPATH": path})


def main(work):
    RELEASES.mkdir(exist_ok=True)
    prefixes = token_files(work)
    for name, (packages, job) in JOBS.items():
        (work / name).mkdir()
        start = saved("llama_tp1") / "iter_0000020"
        run(packages, "distributed_peer", start, name, json.dumps(job), *prefixes, work=work)
        shutil.rmtree(RELEASES / name, ignore_errors=True)
        shutil.move(work / name / job["forms"][0], RELEASES / name)
        shutil.move(work / name / "losses.json", RELEASES / name)
    run(CORE_21, "parts_peer", RELEASES / "parts.json", work=work)
    for release, others in BRIDGES.items():
        run(f"megatron-bridge=={release} {others}", "bridge_peer", release, RELEASES / "bridge", work=work)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
