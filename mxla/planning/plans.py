"""The result of `mxla.plan`, and how it is shown in a terminal and in a notebook.

`mxla.plan` estimates memory, speed and cost for a model on some GPUs, without running it. A *layout* is one candidate:
a choice of parallel sizes, microbatch size and recomputation. The planner fills in the figures, and this file only
defines and formats them.
"""

import html
import math
from typing import TYPE_CHECKING, Any, TypedDict

from mxla.config import Config
from mxla.config.tables import HtmlTable
from mxla.errors import InputError
from mxla.kernels.choice import is_fallback
from mxla.kernels.target import Target
from mxla.sharding.layout import Layout, make_layout

if TYPE_CHECKING:
    from mxla.runtime.param_specs import ParamSpec

# The column of the table for each field of `parallel`.
_AXIS_TITLES = {
    "data": "data",
    "fsdp": "fsdp",
    "tensor": "tensor",
    "context": "ctx",
    "pipeline": "pipe",
    "expert": "expert",
}
_PART_TITLES = {"reference": "ref", "rollouts": "roll"}  # The other parts of the memory go by their first letters.


class CollectiveTotals(TypedDict):
    """All calls of one collective, such as `all-gather`, in a compiled step."""

    calls: float
    gb: float
    overlapped_gb: float  # The part of `gb` that is sent while a matmul or attention runs.


class CompiledFigures(TypedDict, total=False):
    """Figures from a layout's compiled train step, averaged over the GPUs. A layout has all of these keys or none."""

    compiled_memory_gib: float
    compiled_host_gib: float
    compiled_communication: float  # Like `communication`, but modelled from the compiled schedule.
    collectives: dict[str, CollectiveTotals]  # By XLA's opcode.
    # For each operation that would use cuDNN, which cannot be compiled without a GPU: the backend compiled instead.
    stand_ins: dict[str, str]
    calls: dict[str, float]  # How often a step calls each library, such as cuBLAS, and Pallas kernels.


class LayoutRow(CompiledFigures):
    """One entry of a plan's `layouts`. Memory is that of one GPU."""

    overrides: list[str]  # The layout's settings, as `section.key=value`. The table's first columns come from these.
    command: str  # The `mxla train` command that uses them.
    memory_gib: float
    memory_parts_gib: dict[str, float]  # From `memory.memory_by_part`.
    host_gib: float
    fits: bool
    kernels: dict[str, str]  # The implementation of each operation, such as {"attention": "cudnn"}.
    step_seconds: float
    communication: float  # The fraction of a step that goes to exposed communication.
    bubble: float  # The fraction of a step that goes to the pipeline bubble.
    tokens_per_second_per_gpu: float
    tflops_per_gpu: float
    days: float
    dollars: float
    basis: dict[str, str]  # For each figure, whether it is "estimated", "compiled" or "modelled".


class StageRow(TypedDict):
    """A stage of the run after the first, on its best layout."""

    after: int
    tokens: int
    flops: float
    layout: LayoutRow  # Its days and dollars are the stage's own, and it has no command.


class PlanFigures(TypedDict):
    """The keys of a `Plan`."""

    gpu: str
    gpus: int
    budget_gib: float  # The memory that XLA may use of one GPU.
    tokens: int  # In the whole run.
    price: float  # Dollars for an hour of one GPU.
    parameters: int  # Without those of multi-token prediction.
    active_parameters: int
    mtp_parameters: int
    flops_per_token: float
    flops: float  # Of the whole run.
    fewest_gpus: int | None  # If no layout fits: the smallest usual number of GPUs on which one does, if any.
    basis: dict[str, str]  # For each figure, whether it is "counted" or "estimated".
    layouts: list[LayoutRow]  # Of the first stage, the best first. Their days and dollars are the whole run's.
    stages: list[StageRow]


class Plan(dict[str, Any]):
    """The figures that `mxla plan --json` prints, as a dictionary. Printing it shows the table of layouts."""

    def __init__(self, figures: PlanFigures, config: Config) -> None:
        super().__init__(figures)
        self._config = config

    def __str__(self) -> str:
        return "\n".join([*_heading(self), "", *_table_lines(self["layouts"]), *_footer(self)])

    def _repr_html_(self) -> str:
        table = HtmlTable(map(_cells, self["layouts"]))._repr_html_()
        return _as_html(_heading(self)) + table + _as_html(_footer(self))

    def shardings(self, layout: int = 0) -> HtmlTable:
        """Lists each stored array of one of `layouts`, and the axes of the mesh that split each of its dimensions."""
        from mxla.training.train_step import build_sharded_models  # An estimate must not wait for Flax.

        if not 0 <= layout < len(self["layouts"]):
            raise InputError(f"The plan has the layouts 0 to {len(self['layouts']) - 1}, and no {layout}.")
        config = self._config.override(self["layouts"][layout]["overrides"])
        mesh_layout = make_layout(config, self["gpus"])
        # Only shapes are needed, so there is no mesh. The second model is the one with pipeline stages, if any.
        _, model = build_sharded_models(config, mesh_layout, mesh=None, target=Target(gpu=True, capability=9.0))
        return HtmlTable(_sharding_row(name, param, mesh_layout) for name, param in model.param_specs.items())


def _sharding_row(name: str, param: "ParamSpec", layout: Layout) -> dict[str, Any]:
    """Describes a weight array as it is stored between steps, and the shard of it that one GPU holds."""
    shard = []
    for size, axes in zip(param.stored.shape, param.spec, strict=True):
        if isinstance(axes, str):  # An entry of a `PartitionSpec` is an axis, a tuple of axes, or None.
            axes = (axes,)
        shard.append(size // math.prod(layout.mesh_axes[axis] for axis in axes or ()))
    return {
        "array": name,
        "shape": param.stored.shape,
        "axes": tuple(param.spec),
        "on a GPU": tuple(shard),
        "MiB": round(math.prod(shard) * param.stored.dtype.itemsize / 2**20, 2),
    }


def _as_html(lines: list[str]) -> str:
    return "".join(f"<div>{html.escape(line.strip())}</div>" for line in lines)


def _heading(plan: Plan) -> list[str]:
    """Returns the lines above the table: the model's counts, and the hardware."""
    parameters = f"Counted: {plan['parameters']:,} parameters, {plan['active_parameters']:,} active"
    if plan["mtp_parameters"]:
        parameters += f", {plan['mtp_parameters']:,} more for multi-token prediction"
    return [
        parameters,
        f"         {plan['flops_per_token']:.4g} FLOPs a token, {plan['flops']:.4g} for {plan['tokens']:,} tokens",
        "",
        f"Estimated for {plan['gpus']} x {plan['gpu']}, each with {plan['budget_gib']:.0f} GiB for XLA and at "
        f"${plan['price']:.2f} an hour. Nothing here is measured.",
    ]


def _table_lines(layouts: list[LayoutRow]) -> list[str]:
    """Returns the table as right-aligned text, with the columns of the best layout."""
    rows = [_cells(layout) for layout in layouts]
    titles = {title: title for title in rows[0]}
    rows.insert(0, titles)
    widths = {title: max(len(row[title]) for row in rows) for title in titles}
    return ["  ".join(row[title].rjust(width) for title, width in widths.items()) for row in rows]


def _cells(layout: LayoutRow) -> dict[str, str]:
    """Returns a layout's row of the table, by the columns' titles."""
    settings = {}  # By their names without the section.
    for override in layout["overrides"]:
        name, _, value = override.partition("=")
        settings[name.partition(".")[2]] = value
    cells = {title: settings[name] for name, title in _AXIS_TITLES.items() if name in settings}
    if settings.get("pipeline_chunks", "1") != "1":
        cells["pipe"] += f"x{settings['pipeline_chunks']}"
    parts = layout["memory_parts_gib"]
    cells |= {
        "micro": settings["micro_batch_size"],
        "recompute": settings["recompute"],
        "GiB": f"{layout['memory_gib']:.1f}",
        "+".join(_PART_TITLES.get(name, name[0]) for name in parts): "+".join(f"{gib:.0f}" for gib in parts.values()),
    }
    if layout["host_gib"]:
        cells["host GiB"] = f"{layout['host_gib']:.0f}"
    return cells | {
        "fits": "yes" if layout["fits"] else "no",
        "comm": f"{layout['communication']:.0%}",
        "bubble": f"{layout['bubble']:.0%}",
        "tokens/s": f"{layout['tokens_per_second_per_gpu']:,.0f}",
        "TFLOP/s": f"{layout['tflops_per_gpu']:.0f}",
        "days": f"{layout['days']:,.1f}",
        "cost": f"${layout['dollars']:,.0f}",
    }


def _footer(plan: Plan) -> list[str]:
    """Returns the lines below the table: its legend, the kernels, any compiled figures, and what to do next."""
    layouts: list[LayoutRow] = plan["layouts"]
    parts = layouts[0]["memory_parts_gib"]
    *first_parts, last_part = parts
    lines = [
        "",
        f"GiB is the sum of {', '.join(first_parts)} and {last_part}. Tokens/s and TFLOP/s are a GPU's.",
        *_kernel_lines(layouts),
    ]
    if "rollouts" in parts:
        lines += ["The times include GRPO's sampling, with every prompt and completion as long as it may be."]
    if plan["stages"]:
        lines += ["", "The rows above are the first stage's. Their days and cost include these stages:"]
        for stage in plan["stages"]:
            lines += [f"After step {stage['after']:,}, {stage['tokens']:,} tokens:", *_table_lines([stage["layout"]])]
    for number, layout in enumerate(layouts, 1):
        if "compiled_memory_gib" in layout:
            lines += ["", *_compiled_lines(number, layout)]
    if too_large := [stage["after"] for stage in plan["stages"] if not stage["layout"]["fits"]]:
        problem = f"The stage after step {too_large[0]:,} does not fit on {plan['gpus']} x {plan['gpu']}"
        return [*lines, "", f"{problem}: use more GPUs, or give it another layout."]
    if layouts[0]["fits"]:
        return [*lines, "", layouts[0]["command"]]
    # 16,384 is the most GPUs that `Search.fewest_gpus` tries.
    remedy = f"The fewest GPUs that do: {plan['fewest_gpus']} (estimated)" if plan["fewest_gpus"] else "Nor on 16,384"
    savers = "precision.moments=bfloat16, precision.master=remainder and offload.optimizer=true save memory."
    if parts.get("rollouts", 0) > parts["optimizer"]:
        savers = "Each of GRPO's engines holds the model on grpo.tensor GPUs, which must divide the GPUs and the heads."
    return [*lines, "", f"Nothing fits on {plan['gpus']} x {plan['gpu']}. {remedy}.", savers]


def _kernel_lines(layouts: list[LayoutRow]) -> list[str]:
    """Names the kernels that the layouts' estimates assume, in one line for each set of kernels."""
    rows_by_kernels: dict[str, list[str]] = {}
    for number, layout in enumerate(layouts, 1):
        names = [
            f"{operation} xla (slow)" if is_fallback(operation, backend) else f"{operation} {backend}"
            for operation, backend in layout["kernels"].items()
        ]
        rows_by_kernels.setdefault(", ".join(names) or "none", []).append(str(number))
    if len(rows_by_kernels) == 1:
        return [f"Kernels: {kernels}." for kernels in rows_by_kernels]
    return [f"Kernels of row {', '.join(numbers)}: {kernels}." for kernels, numbers in rows_by_kernels.items()]


def _compiled_lines(number: int, layout: LayoutRow) -> list[str]:
    """Describes the compiled step of the table's row `number`: its memory, kernels and collectives."""
    memory = f"{layout['compiled_memory_gib']:.1f} GiB a GPU"
    if layout["compiled_host_gib"]:
        memory += f", and {layout['compiled_host_gib']:.1f} on the host"
    lines = [f"Compiled, row {number}: {memory}. A step of the mean GPU has:"]
    for name, backend in layout["kernels"].items():
        lines.append(f"  {name} kernel: {backend}")
    for name, backend in layout["stand_ins"].items():
        lines.append(
            f"  (JAX needs a GPU to build cuDNN's {name}, so in these figures the {backend} kernel takes its place)"
        )
    for name, times in layout["calls"].items():
        lines.append(f"  {name}: {times:,.0f} calls")
    for opcode, totals in layout["collectives"].items():
        traffic = f"{totals['gb']:,.1f} GB, {totals['overlapped_gb']:,.1f} of them overlapped"
        lines.append(f"  {opcode}: {totals['calls']:,.0f} calls, {traffic}")
    if layout["collectives"]:
        shares = f"{layout['compiled_communication']:.1%} of the step (the estimate: {layout['communication']:.1%})"
        lines.append(f"  exposed communication, modelled from the schedule: {shares}")
    return lines
