"""The tests of `tests/gpu`, each as a job."""

import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.gpu.wheels import ROOT
from benchmarks.gpu.worker import Skipped

FOLDER = "tests/gpu/"
# Without autotuning a test compiles sooner. Other installed plugins would only slow its start.
ENVIRONMENT = {"MXLA_TEST_GPU": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "XLA_FLAGS": "--xla_gpu_autotune_level=0"}
_OPTIONS = ["-q", "--tb=short", "-p", "no:cacheprovider", "--rootdir", str(ROOT)]


def collect(environment: Mapping[str, str]) -> list[str]:
    """The tests' ids. If they cannot be collected, the folder itself, whose job then fails with the cause."""
    command = [sys.executable, "-m", "pytest", *_OPTIONS, "--collect-only", FOLDER]
    listing = subprocess.run(command, cwd=ROOT, env={**environment, **ENVIRONMENT}, capture_output=True, text=True)
    found = [line for line in listing.stdout.splitlines() if line.startswith(FOLDER) and "::" in line]
    return found if listing.returncode == 0 else [FOLDER]


class _Listener:
    def __init__(self) -> None:
        self.reports: list[Any] = []

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)

    def pytest_collectreport(self, report: Any) -> None:
        self.reports.append(report)


def run(test: str) -> Iterator[dict[str, Any]]:
    import pytest

    listener = _Listener()
    status = pytest.main([*_OPTIONS, str(ROOT / test)], plugins=[listener])
    for report in listener.reports:
        if report.skipped:
            raise Skipped(report.longrepr[2].removeprefix("Skipped: "))
        if report.failed:
            errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            raise AssertionError(" ".join(errors[:2]))
    if status:
        raise RuntimeError(f"pytest exited with status {status}")
    yield {"test": test}
