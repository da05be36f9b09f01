"""A plan as it is shown."""

import html
import math
from typing import Any

from mxla.config import Config
from mxla.config.tables import Table
from mxla.errors import InputError
from mxla.kernels.target import Target
from mxla.sharding.layout import make_layout

_AXES = {"data": "data", "fsdp": "fsdp", "tensor": "tensor", "context": "ctx", "pipeline": "pipe", "expert": "expert"}


class Plan(dict[str, Any]):
    def __init__(self, figures: dict[str, Any], config: Config) -> None:
        super().__init__(figures)
        self._config = config

    def __str__(self) -> str:
        return "\n".join(_lines(self))

    def _repr_html_(self) -> str:
        lines = [line.strip() for line in _lines(self)]
        before, after = lines[:4], lines[6 + len(self["layouts"]) :]
        text = ["".join(f"<div>{html.escape(line)}</div>" for line in part) for part in (before, after)]
        return Table(map(_cells, self["layouts"]))._repr_html_().join(text)

    def shardings(self, layout: int = 0) -> Table:
        """Each stored array of one of `layouts`, and the axes of the mesh that split each of its dimensions."""
        from mxla.training.train_step import networks  # An estimate must not wait for Flax.

        if not 0 <= layout < len(self["layouts"]):
            raise InputError(f"The plan has the layouts 0 to {len(self['layouts']) - 1}, and no {layout}.")
        config, rows = self._config.override(self["layouts"][layout]["overrides"]), Table()
        own = make_layout(config, self["gpus"], gpu=True)
        for name, slot in networks(config, own, None, Target(gpu=True, capability=9.0))[1].param_specs.items():
            axes = [(x,) if isinstance(x, str) else x or () for x in slot.spec]
            shard = [
                n // math.prod(map(own.mesh_axes.__getitem__, x)) for n, x in zip(slot.stored.shape, axes, strict=True)
            ]
            size = round(math.prod(shard) * slot.stored.dtype.itemsize / 2**20, 2)
            rows.append(
                {
                    "array": name,
                    "shape": slot.stored.shape,
                    "axes": tuple(slot.spec),
                    "on a GPU": tuple(shard),
                    "MiB": size,
                }
            )
        return rows


def _lines(found: dict[str, Any]) -> list[str]:
    layouts, further = found["layouts"], found["mtp_parameters"]
    rows = [_cells(layout) for layout in layouts]
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    lines = [
        f"Counted: {found['parameters']:,} parameters, {found['active_parameters']:,} active"
        + f", {further:,} more for multi-token prediction" * bool(further),
        f"         {found['flops_per_token']:.4g} FLOPs a token, {found['flops']:.4g} for {found['tokens']:,} tokens",
        "",
        f"Estimated for {found['gpus']} x {found['gpu']}, each with {found['budget_gib']:.0f} GiB for XLA and at "
        f"${found['price']:.2f} an hour. Nothing here is measured.",
        "",
        *(
            "  ".join(row[name].rjust(width) for name, width in widths.items())
            for row in [{x: x for x in widths}, *rows]
        ),
        "",
        "GiB is the sum of weights, optimizer, gradients, activations and scratch. Tokens/s and TFLOP/s are a GPU's.",
        *_kernel_lines(layouts),
    ]
    for number, layout in enumerate(layouts, 1):
        lines += _compiled(number, layout) if "compiled_memory_gib" in layout else []
    if layouts[0]["fits"]:
        return [*lines, "", layouts[0]["command"]]
    more = f"The fewest GPUs that do: {found['fewest_gpus']} (estimated)" if found["fewest_gpus"] else "Nor on 16,384"
    savers = "precision.moments=bfloat16, precision.master=remainder and offload.optimizer=true save memory"
    return [*lines, "", f"Nothing fits on {found['gpus']} x {found['gpu']}. {more}.", f"{savers}."]


def _kernel_lines(layouts: list[dict[str, Any]]) -> list[str]:
    """The kernels that the rows are priced with."""
    rows: dict[str, list[str]] = {}
    for number, layout in enumerate(layouts, 1):
        names = [
            f"{name} {backend}" + (" (slow)" if backend == "xla" else "") for name, backend in layout["kernels"].items()
        ]
        rows.setdefault(", ".join(names) or "none", []).append(str(number))
    if len(rows) == 1:
        return [f"Kernels: {names}." for names in rows]
    return [f"Kernels of row {', '.join(numbers)}: {names}." for names, numbers in rows.items()]


def _cells(layout: dict[str, Any]) -> dict[str, str]:
    chosen = {name.partition(".")[2]: value for name, _, value in (x.partition("=") for x in layout["overrides"])}
    cells = {title: chosen[name] for name, title in _AXES.items() if name in chosen}
    cells["pipe"] += f"x{chosen['pipeline_chunks']}" if chosen.get("pipeline_chunks", "1") != "1" else ""
    return cells | {
        "micro": chosen["micro_batch_size"],
        "recompute": chosen["recompute"],
        "GiB": f"{layout['memory_gib']:.1f}",
        "w+o+g+a+s": "+".join(f"{x:.0f}" for x in layout["memory_parts_gib"].values()),
        **({"host GiB": f"{layout['host_gib']:.0f}"} if layout["host_gib"] else {}),
        "fits": "yes" if layout["fits"] else "no",
        "comm": f"{layout['communication']:.0%}",
        "bubble": f"{layout['bubble']:.0%}",
        "tokens/s": f"{layout['tokens_per_second_per_gpu']:,.0f}",
        "TFLOP/s": f"{layout['tflops_per_gpu']:.0f}",
        "days": f"{layout['days']:,.1f}",
        "cost": f"${layout['dollars']:,.0f}",
    }


def _compiled(number: int, layout: dict[str, Any]) -> list[str]:
    host = f", and {layout['compiled_host_gib']:.1f} on the host" * bool(layout["compiled_host_gib"])
    return [
        "",
        f"Compiled, row {number}: {layout['compiled_memory_gib']:.1f} GiB a GPU{host}. A step of the mean GPU has:",
        *(f"  {name} kernel: {backend}" for name, backend in layout["kernels"].items()),
        *(
            f"  (JAX needs a GPU to build cuDNN's {name}, so in these figures the {backend} kernel takes its place)"
            for name, backend in layout["stand_ins"].items()
        ),
        *(f"  {name}: {times:,.0f} calls" for name, times in layout["calls"].items()),
        *(
            f"  {kind}: {own['calls']:,.0f} calls, {own['gb']:,.1f} GB, {own['overlapped_gb']:,.1f} of them overlapped"
            for kind, own in layout["collectives"].items()
        ),
    ]
