"""Reads a step compiled for GPUs: its matmuls, kernels and collectives, counted through its loops."""

import collections
import dataclasses
import json
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b([a-z]+\d+\w*|pred)\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"(all-gather|reduce-scatter|all-reduce|(?:ragged-)?all-to-all|collective-permute)(-start)?")
_GROUPED = re.compile(r'op_name="[^"]*jit\((product|up_projection|hidden_gradients|weight_gradients)\)')
_FP8 = re.compile(r"\bf8e\dm\d\w*\[")
_ATTENTION = re.compile(r'op_name="[^"]*jit\((forward|key_gradients)\)')


class Buffer(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


class Collective(NamedTuple):
    kind: str
    buffers: list[Buffer]  # Whole: after a gather, or before a scatter.
    times: float  # In one step.
    overlapped: bool  # A matmul or attention lies between its start and its end.
    text: str

    @property
    def bytes(self) -> float:
        """A ring of n devices moves (n - 1) / n of this through each."""
        return self.times * sum(buffer.bytes for buffer in self.buffers) * (2 if self.kind == "all-reduce" else 1)


class _Instruction(NamedTuple):
    results: list[Buffer]
    opcode: str
    operands: list[str]
    text: str


@dataclasses.dataclass
class HloStats:
    """What one device does in one step."""

    open_trips: int
    stage_loops: Sequence[float]
    matmul_flops: float = 0
    heavy_calls: int = 0  # Matmuls and attention kernels met so far, each counted once.
    expert_flops: float = 0  # Of the grouped matmuls, for each row of a device's experts.
    calls: dict[str, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(int))
    collectives: list[Collective] = dataclasses.field(default_factory=list)
    buffers: set[Buffer] = dataclasses.field(default_factory=set)  # Those in memory: not inside a fusion.


def census(hlo: str, open_trips: int = 1, stage_loops: Sequence[float] = ()) -> HloStats:
    """`open_trips` is the length of the loop over microbatches, which the program leaves open.

    `stage_loops` says how often a step runs each of a pipeline's loops.
    The experts' load is taken to be even enough for one round.
    """
    computations: dict[str, dict[str, _Instruction]] = {}
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = computations["ENTRY" if header[1] else header[2]] = {}
        elif found := _INSTRUCTION.match(line):
            name, types, opcode, rest = found.groups()
            results = [
                Buffer(dtype, tuple(map(int, filter(None, sizes.split(","))))) for dtype, sizes in _ARRAY.findall(types)
            ]
            current[name] = _Instruction(results, opcode, re.findall(r"%([^\s,]+)", rest.partition(")")[0]), rest)
    total = HloStats(open_trips, stage_loops)
    _walk(computations, "ENTRY", 1, total, fused=False)
    return total


def _walk(
    computations: dict[str, dict[str, _Instruction]], name: str, times: float, total: HloStats, *, fused: bool
) -> None:
    instructions = computations[name]
    started: dict[str, tuple[slice, float]] = {}  # Collectives in flight, and the heavy calls before them.
    for key, (results, opcode, operands, text) in instructions.items():
        before = len(total.collectives)
        if not fused:
            total.buffers.update(results)
        if opcode == "while" and "further_rounds/while" not in text:
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', text)
            _walk(
                computations,
                re.findall(r"body=%([^\s,]+)", text)[0],
                times * int(trips[1] if trips else total.open_trips),
                total,
                fused=fused,
            )
        elif opcode == "conditional":
            taken = total.stage_loops[int(re.findall(r"stage_loop_(\d+)", text)[0])]
            _walk(computations, re.findall(r"true_computation=%([^\s,]+)", text)[0], taken, total, fused=fused)
        elif opcode in ("fusion", "call", "async-start"):
            callee = re.findall(r"(?:calls|to_apply)=%([^\s,]+)", text)[0]
            _walk(computations, callee, times, total, fused=fused or opcode == "fusion")
        elif opcode == "custom-call":
            target = re.findall(r'custom_call_target="([^"]+)"', text)[0]
            target += "$f8" * (target.startswith("mosaic") and bool(_FP8.search(text)))
            total.calls[target] += times
            heavy = target.startswith("__cublas") or target.endswith("$f8")
            total.heavy_calls += heavy or bool(_GROUPED.search(text) or _ATTENTION.search(text))
            if target.startswith("__cublas"):
                config = json.loads(text.partition("backend_config=")[2])["gemm_backend_config"]
                dims = config["dot_dimension_numbers"]["lhs_contracting_dimensions"]
                left = instructions[operands[0]].results[0]
                total.matmul_flops += (
                    times * 2 * math.prod(results[0].shape) * math.prod(left.shape[int(dim)] for dim in dims)
                )
            elif _GROUPED.search(text):
                arrays = [*results, *(instructions[operand].results[0] for operand in operands)]
                total.expert_flops += times * 2 * max(math.prod(x.shape[1:]) for x in arrays if len(x.shape) == 3)
        elif kind := _COLLECTIVE.fullmatch(opcode):
            inputs = [instructions[operand].results[0] for operand in operands]
            if kind[1] == "ragged-all-to-all":  # What travels is at most the smaller of the two buffers.
                inputs = [min(inputs[:2], key=lambda buffer: buffer.bytes)]
            buffers = results[-len(inputs) :] if kind[1] == "all-gather" else inputs
            total.collectives.append(Collective(kind[1], buffers, times, False, text))
        if opcode.endswith("-start"):
            started[key] = slice(before, len(total.collectives)), total.heavy_calls
        elif opcode.endswith("-done") and operands[0] in started:
            which, calls = started.pop(operands[0])
            total.collectives[which] = [
                c._replace(overlapped=total.heavy_calls > calls) for c in total.collectives[which]
            ]
