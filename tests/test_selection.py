"""Which tests a command runs: the tiers of conftest.py, and the list of `make quick`."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = """
import sys
import pytest

@pytest.fixture(autouse=True, scope="session")
def imports_no_jax():
    yield
    assert "jax" not in sys.modules

def test_plain(): pass

@pytest.mark.slow
@pytest.mark.parametrize("size", ["small", pytest.param("large", marks=pytest.mark.exhaustive)])
def test_slow(size): pass

@pytest.mark.gpu
def test_gpu(): pass
"""


@pytest.mark.parametrize(
    ("arguments", "outcomes"),
    [
        (["test_a.py"], {"test_plain": "PASSED"}),
        (["test_a.py::test_slow"], {"test_slow[small]": "PASSED", "test_slow[large]": "PASSED"}),
        (["test_a.py::test_slow[large]", "test_a.py::test_gpu"], {"test_slow[large]": "PASSED", "test_gpu": "SKIPPED"}),
        (["-m", "slow or not slow", "test_a.py::test_slow"], {"test_slow[small]": "PASSED"}),
    ],
    ids=["file", "function", "cases", "marks_decide"],
)
def test_a_marked_test_runs_if_it_is_named_or_its_mark_is(arguments, outcomes, tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_a.py").write_text(EXAMPLE)
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", "-v", *arguments]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert dict(re.findall(r"^test_a\.py::(\S+) ([A-Z]+)", result.stdout, re.MULTILINE)) == outcomes


def quick_entries():
    """The files, folders and test ids that tests/quick.txt selects or deselects."""
    lines = (ROOT / "tests/quick.txt").read_text().splitlines()
    return [line.removeprefix("--deselect=") for line in lines if line and not line.startswith("#")]


def test_the_quick_list_names_only_what_exists():
    for entry in quick_entries():
        path, _, test = entry.partition("::")
        assert (ROOT / path).exists(), entry
        if test:
            assert f"\ndef {test.partition('[')[0]}(" in (ROOT / path).read_text(), entry


def top_level_imports(file):
    for statement in ast.parse(file.read_text()).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield statement.module


def test_the_quick_tests_are_collected_without_torch():
    """CI has torch and does not run `make quick`, so nothing else would notice."""
    pending = set()
    for entry in quick_entries():
        path = ROOT / entry.partition("::")[0]
        pending.update(path.glob("test_*.py") if path.is_dir() else [path])
    seen = set()
    while pending:
        file = pending.pop()
        seen.add(file)
        for module in top_level_imports(file):
            assert module.partition(".")[0] != "torch", f"{file} imports torch"
            helper = ROOT / f"{module.replace('.', '/')}.py"
            if module.startswith("tests.") and helper.exists() and helper not in seen:
                pending.add(helper)
