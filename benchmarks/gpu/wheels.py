"""Installs what this Python lacks from the wheels of `make gpu-pack`. Until then only the standard library is there."""

import hashlib
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "wheels"


def complete_environment() -> dict[str, str]:
    """The variables under which this Python imports mxla and all that it needs. Its own packages stay untouched."""
    if sys.version_info < (3, 12):  # noqa: UP036
        sys.exit(f"error: mxla needs Python 3.12 or later, and {sys.executable} is older. Name another with PYTHON=.")
    site = ROOT / ".wheels_cache" / hashlib.sha256(sys.prefix.encode()).hexdigest()[:12]
    paths = [str(ROOT), str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    if WHEELS.is_dir():
        _install(site, environment)
    return environment


def _install(site: Path, environment: dict[str, str]) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = [*project["project"]["dependencies"], *project["dependency-groups"]["gpu-check"]]
    # pip keeps each installed package that is new enough, and reports the wheels that it would add.
    report = json.loads(_pip(["--dry-run", "--report", "-", *requirements], environment))
    lacking = [f"{item['metadata']['name']}=={item['metadata']['version']}" for item in report["install"]]
    if lacking:
        print(f"installing from {WHEELS.name}/: {' '.join(lacking)}", flush=True)
        _pip(["--no-deps", "--upgrade", "--target", str(site), *lacking], environment)


def _pip(arguments: list[str], environment: dict[str, str]) -> str:
    """Runs the packed pip, since the machine may have none."""
    pip = next(WHEELS.glob("pip-*.whl"), None)
    if pip is None:
        sys.exit(f"error: {WHEELS} is incomplete. Run `make gpu-pack` again.")
    options = ["--isolated", "install", "--quiet", "--no-index", "--find-links", str(WHEELS)]
    command = [sys.executable, str(pip / "pip"), *options, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(
            f"{result.stderr}error: {sys.executable} lacks a package that {WHEELS.name}/ does not hold for it. "
            "The wheels leave out JAX, NumPy, SciPy, PyArrow and TensorStore, and are for one Python and processor."
        )
    return result.stdout
