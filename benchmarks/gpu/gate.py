"""The third gate: what ptxas made of a Pallas kernel."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import jax


class Report(NamedTuple):
    kernel: str
    ptx: str
    ptxas: str

    @property
    def faults(self) -> list[str]:
        """Empty if the kernel passes."""
        found = []
        if spilled := max(map(int, re.findall(r"(\d+) bytes spill stores", self.ptxas))):
            found.append(f"{self.kernel} spills {spilled} bytes")
        if "serialized" in self.ptxas or "Performance Loss" in self.ptxas:
            found.append(f"{self.kernel} has serialized matmuls")
        if self.would_hang:
            found.append(
                f"{self.kernel} would hang: it has {self.registers} registers, and needs {self.least_registers}"
            )
        return found

    @property
    def would_hang(self) -> bool:
        return self.registers < self.least_registers

    @property
    def registers(self) -> int:
        return int(re.findall(r"Used (\d+) registers", self.ptxas)[0])

    @property
    def least_registers(self) -> int:
        """`setmaxnreg` shares out the registers that the block was launched with, and waits for ever for any more."""
        wanted = dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", self.ptx))
        if not wanted:
            return 0
        warpgroups = int(re.findall(r"\.maxntid (\d+)", self.ptx)[0]) // 128
        return -(-(int(wanted["inc"]) * (warpgroups - 1) + int(wanted["dec"])) // warpgroups)


@contextlib.contextmanager
def ptxas_reports() -> Iterator[list[Report]]:
    """Afterwards the list has a report for each kernel that was compiled meanwhile.

    Mosaic compiles a kernel once in a process, and not at all if the program is in JAX's cache.
    """
    reports: list[Report] = []
    variables = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    sys.stdout.flush()
    with tempfile.TemporaryFile("w+") as dump, open(os.dup(1), "wb") as original:
        os.environ.update(variables)
        os.dup2(dump.fileno(), 1)
        try:
            yield reports
        finally:
            os.dup2(original.fileno(), 1)
            for name in variables:
                del os.environ[name]
        dump.seek(0)
        reports += read_reports(dump.read())


def triton_spills(lowered: jax.stages.Lowered) -> bool:
    """Whether a program's Triton kernel spills registers. XLA compiles those, and keeps ptxas's report to itself."""
    # The tests lower LLVM's effort, which a real run does not.
    options = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    try:
        lowered.compile(options | {"xla_gpu_fail_ptx_compilation_on_register_spilling": True})
    except jax.errors.JaxRuntimeError as error:
        if "register spilling" in str(error):
            return True
        raise
    return False


def read_reports(dump: str) -> Iterator[Report]:
    """XLA compiles kernels side by side, so a kernel's PTX and its report are paired by name."""
    ptx = dict(re.findall(r"\.entry (\w+)_mosaic_gpu_kernel\((.*?)\n}\n", dump, re.DOTALL))
    for text in re.findall(r"^(?:ptxas .*\n|    \d+ bytes stack.*\n)+?ptxas info +: Used .*\n", dump, re.MULTILINE):
        (kernel,) = re.findall(r"Compiling entry function '(\w+)_mosaic_gpu_kernel'", text)
        yield Report(kernel, ptx[kernel], text)
