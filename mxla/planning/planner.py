"""`mxla plan`: ranks the layouts of a run, adds its duration and cost, and compiles the best layout on request.

A *layout* is a choice of parallel sizes, microbatch size and recomputation. `Search` estimates the memory and the speed
of each from formulas, so no GPU and no data is needed. A *row* is one layout's figures in the resulting `Plan`.
"""

import json
import math
import os
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mxla.cluster.gpus import HOST_GIB, Gpu, parse_gpus
from mxla.config import Config, stages
from mxla.config.root import Overrides, parse_overrides, presets
from mxla.config.sources import config_sources, user_set_keys
from mxla.config.training import LENGTH_SETTINGS, token_count
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.errors import InputError
from mxla.kernels.fp8.recipe import Recipe
from mxla.kernels.target import Target
from mxla.models.flops import flops_per_token
from mxla.models.tokenization import resolve_with_tokenizer
from mxla.planning.hlo import HloStats
from mxla.planning.plans import CollectiveTotals, LayoutRow, Plan, PlanFigures, StageRow
from mxla.planning.search import Estimate, Search, search_defaults

_LAYOUTS_SHOWN = 10
_SAVED_MODELS_LENGTH = 4096
_SEQUENCES_PER_GPU = 8
_MAX_LAYOUTS_COMPILED = 3


class _Workload(NamedTuple):
    """What turns the time of a step into a run's throughput, duration and cost."""

    gpus: int
    price: float  # Dollars for an hour of one GPU.
    tokens: int  # In the whole run.
    tokens_per_step: int
    flops_per_token: float


def plan(
    config: Config | str | os.PathLike[str] | None = None,
    *,
    gpus: str,
    model: str | None = None,
    start_from: str | os.PathLike[str] | None = None,
    tokens: float | str | None = None,
    price: float | None = None,
    compile: bool = False,
    hlo: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
) -> Plan:
    """Ranks the parallel layouts of a run on these GPUs, such as `64xH100`, and estimates its memory, time and cost.

    `config` is a `Config`, a YAML file or a preset's name, and `model` is a preset's name. The search keeps the
    settings that you give, but may change a preset's. `tokens` is the length of the run, and `price` the dollars for an
    hour of one GPU. `compile` compiles the best layout's real step, and `hlo` also writes it to that file.

    `start_from` is a saved model in place of a preset, of which only the config is read. Unless they are given, its
    sequences have 4,096 tokens or its whole context, and a batch has 8 of them for each GPU.
    """
    gpu_count, gpu = parse_gpus(gpus)
    if config is None and model is None and start_from is None:
        raise InputError("There is no model to plan for: give --model PRESET, --from MODEL or a YAML file.")
    if model is not None and start_from is not None:
        raise InputError("Give --model or --from, not both: --from takes the model from its checkpoint.")
    if hlo is not None and not Path(hlo).expanduser().absolute().parent.is_dir():
        raise InputError(f"Cannot write {hlo}: its folder does not exist.")
    fixed_settings = user_set_keys(overrides, model, config)  # The names of those that the search must not change.
    sources = config_sources(model, config)
    command_settings: dict[str, Any] = {}  # What the printed `mxla train` command repeats.
    if start_from is not None:
        architecture, sizes = _saved_model_settings(start_from, gpu_count)
        sources.insert(0, architecture | sizes)
    settings = with_vocabulary(Config.from_settings(*sources, search_defaults(fixed_settings), overrides))
    if start_from is not None:
        for name in ("layers", "width", "heads"):
            if getattr(settings.model, name) != architecture["model"][name]:
                raise InputError(f"model.{name} is fixed by the weights of {start_from}: leave it out, or use --model.")
        # A fine-tune would otherwise fit these to its data.
        command_settings = {"train.seq_len": settings.train.seq_len, "train.batch_size": settings.train.batch_size}
    if settings.precision.compute == "fp8":  # Refuses an FP8 recipe that this GPU or the experts' kernel cannot run.
        recipe = Recipe.of(settings.precision.fp8, Target.planned(gpu), keeps_amax_history=True)
        recipe.check_experts(settings.kernels.moe)
    search = Search(settings, gpu, fixed_settings)

    train = settings.train
    command_settings |= parse_overrides(overrides)
    total_tokens = _run_tokens(settings, tokens, command_settings)
    if tokens is not None:
        command_settings["train.steps"] = stages.steps_for_tokens(settings, total_tokens)
    if price is None:
        price = gpu.dollars
    if not 0 <= price < math.inf:
        raise InputError(f"The price is {price}: give the dollars for an hour of one GPU.")
    flops = flops_per_token(settings.model, train.seq_len)
    workload = _Workload(gpu_count, price, total_tokens, train.batch_size * train.seq_len, flops)
    later_stages = _later_stages(settings, gpu, fixed_settings, workload)
    workload = workload._replace(tokens=total_tokens - sum(stage["tokens"] for stage in later_stages))

    rows = []
    for estimate in search.ranked(gpu_count)[:_LAYOUTS_SHOWN]:
        others = {name: value for name, value in command_settings.items() if name not in estimate.settings}
        command = _train_command(config, model, start_from, as_overrides(others | estimate.settings))
        if later_stages:  # Each stage needs a layout of its own.
            command = _train_command(config, model, start_from, [*as_overrides(command_settings), "--auto-layout"])
        row = _estimated_row(estimate, workload, command)
        row["days"] += sum(stage["layout"]["days"] for stage in later_stages)
        row["dollars"] += sum(stage["layout"]["dollars"] for stage in later_stages)
        rows.append(row)
    if compile or hlo is not None:
        _compile_until_one_fits(rows, settings, gpu_count, gpu, hlo)

    counted = ("parameters", "active_parameters", "mtp_parameters", "flops_per_token", "flops")
    figures: PlanFigures = {
        "gpu": gpu.name,
        "gpus": gpu_count,
        "budget_gib": gpu.budget_gib,
        "tokens": total_tokens,
        "price": price,
        "parameters": search.shapes.parameters,
        "active_parameters": search.shapes.active_parameters,
        "mtp_parameters": search.shapes.mtp_parameters,
        "flops_per_token": flops,
        "flops": flops * workload.tokens + sum(stage["flops"] for stage in later_stages),
        "fewest_gpus": None if rows[0]["fits"] else search.fewest_gpus(gpu_count),
        # Says of each figure how it was found.
        "basis": dict.fromkeys(counted, "counted") | {"fewest_gpus": "estimated"},
        "layouts": rows,
        "stages": later_stages,
    }
    return Plan(figures, settings)


def _later_stages(requested: Config, gpu: Gpu, fixed: Collection[str], run: _Workload) -> list[StageRow]:
    """Estimates each stage after the first on its best layout. `run` is the whole run's workload."""
    requested = requested.override({"train.steps": stages.steps_for_tokens(requested, run.tokens)})
    stages.check_stages(requested)
    _, *later = stages.remaining(requested)
    rows = []
    for entry, stage in zip(requested.stages, later, strict=True):
        fixed = [*fixed, *entry]
        train = stage.config.train
        flops = flops_per_token(stage.config.model, train.seq_len)
        workload = _Workload(run.gpus, run.price, stage.tokens, train.batch_size * train.seq_len, flops)
        try:
            best = Search(stage.config, gpu, fixed).ranked(run.gpus)[0]
        except InputError as error:
            raise stages.in_stage(stage.after, error) from None
        layout = _estimated_row(best, workload, command="")
        rows.append(StageRow(after=stage.after, tokens=stage.tokens, flops=flops * stage.tokens, layout=layout))
    return rows


def _saved_model_settings(name: str | os.PathLike[str], gpu_count: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a saved model's architecture, and the default sequence length and batch size of a plan for it."""
    from mxla.formats.opening import open_model  # It imports Flax, which a preset's plan must not wait for.

    saved = open_model(name, config_only=True)
    model = saved.config.model
    context = model.max_positions or saved.export_metadata.context
    if model.cross_attention_layers:  # The stated context is then the encoder's.
        context = saved.config.train.seq_len
    sizes = {"train.seq_len": min(context, _SAVED_MODELS_LENGTH), "train.batch_size": _SEQUENCES_PER_GPU * gpu_count}
    return {"model": model.model_dump()}, sizes


def with_vocabulary(config: Config) -> Config:
    """Returns the config with `model.vocab_size` set. The tokenizer is loaded only if the size must come from it."""
    tokenizer = None if config.model.vocab_size else load_tokenizer(config.data)
    return resolve_with_tokenizer(config, tokenizer)


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Writes settings as the `section.key=value` words of a command line."""
    return [f"{name}={_as_yaml(value)}" for name, value in settings.items()]


def _as_yaml(value: Any) -> str:
    if value is None:
        return "null"
    return json.dumps(value) if isinstance(value, list | tuple) else f"{value}"


def _run_tokens(config: Config, tokens: float | str | None, overrides: Mapping[str, Any]) -> int:
    """Returns the length of the run in tokens: `tokens` if that is given, or else what the config says."""
    train = config.train
    if tokens is None:
        if train.epochs:
            raise InputError("A plan reads no data, so it cannot count train.epochs: give --tokens in its place.")
        return train.tokens or sum(stage.tokens for stage in stages.remaining(config))
    if other_lengths := [name for name in LENGTH_SETTINGS if name in overrides]:
        raise InputError(f"Give --tokens or {other_lengths[0]}, not both: each is the length of the run.")
    return token_count(tokens)


def _train_command(
    config: Config | str | os.PathLike[str] | None,
    model: str | None,
    start_from: str | os.PathLike[str] | None,
    overrides: list[str],
) -> str:
    """Returns the `mxla train` command for a layout, with placeholders in capitals for what a plan does not know."""
    words = ["mxla", "train"]
    if isinstance(config, Config):
        words.append("CONFIG.yaml")
    else:
        if config in presets():
            words.append("--model")
        if config is not None:
            words.append(os.fspath(config))
        if model:
            words += ["--model", model]
    if start_from is not None:
        words += ["--from", os.fspath(start_from)]
    return shlex.join([*words, "--data", "DATA", "--out", "RUN", *overrides])


def _estimated_row(estimate: Estimate, workload: _Workload, command: str) -> LayoutRow:
    """Returns a layout's figures. Its `basis` says of each figure how it was found."""
    seconds = sum(estimate.time)  # `time` is a named tuple of the parts of one step.
    hours = workload.tokens / workload.tokens_per_step * seconds / 3600
    tokens_per_second_per_gpu = workload.tokens_per_step / seconds / workload.gpus
    row: LayoutRow = {
        "overrides": as_overrides(estimate.settings),
        "command": command,
        "memory_gib": estimate.memory_gib,
        "memory_parts_gib": estimate.memory,
        "host_gib": estimate.host_gib,
        "fits": estimate.fits,
        "kernels": estimate.kernels,
        "step_seconds": seconds,
        "communication": estimate.time.communication / seconds,
        "bubble": estimate.time.bubble / seconds,
        "tokens_per_second_per_gpu": tokens_per_second_per_gpu,
        "tflops_per_gpu": tokens_per_second_per_gpu * workload.flops_per_token / 1e12,
        "days": hours / 24,
        "dollars": hours * workload.gpus * workload.price,
        "basis": {},
    }
    row["basis"] = {name: "estimated" for name in row if name not in ("overrides", "command", "basis")}
    return row


def _compile_until_one_fits(
    rows: list[LayoutRow], config: Config, gpu_count: int, gpu: Gpu, hlo: str | os.PathLike[str] | None
) -> None:
    """Adds compiled figures to the first rows, in place, and moves the rows that do not fit to the end."""
    # If even the best layout is estimated not to fit, the others are larger still, so only that one is compiled.
    attempts = _MAX_LAYOUTS_COMPILED if rows[0]["fits"] else 1
    for row in rows[:attempts]:
        _add_compiled_figures(row, config.override(row["overrides"]), gpu_count, gpu, hlo)
        if row["fits"]:
            break
    rows.sort(key=lambda row: not row["fits"])


def _add_compiled_figures(
    row: LayoutRow, config: Config, gpu_count: int, gpu: Gpu, hlo: str | os.PathLike[str] | None
) -> None:
    """Compiles the config's train step, writes its text to any file `hlo`, and adds its figures to `row`."""
    # Flax and the kernels take seconds to import, which an estimate must not wait for.
    from mxla.cluster.devices import find_devices
    from mxla.planning.aot_compile import compile_for, hlo_stats, modelled_exposure, stand_ins
    from mxla.training.kernels import untried_kernels
    from mxla.training.memory_check import memory_bytes, teacher_bytes

    find_devices(local=True)
    train_step, compiled = compile_for(config, gpu_count, gpu)
    text = compiled.as_text() or ""
    memory_gib = (memory_bytes(compiled) + teacher_bytes(train_step)) / 2**30
    analysis = compiled.memory_analysis()
    assert analysis is not None
    host_gib = (analysis.host_argument_size_in_bytes + analysis.host_temp_size_in_bytes) / 2**30
    if hlo is not None:
        Path(hlo).expanduser().write_text(text)
    stats = hlo_stats(train_step, text)
    kernels = untried_kernels(train_step)  # The first backend that can run each operation, without a trial on a GPU.
    row["compiled_memory_gib"] = memory_gib
    row["compiled_host_gib"] = host_gib
    row["fits"] = memory_gib <= gpu.budget_gib and host_gib <= HOST_GIB
    row["collectives"] = _totals_by_collective(stats)
    row["kernels"] = {name: getattr(kernels, name) for name in train_step.kernel_shapes}
    row["stand_ins"] = stand_ins(train_step)  # The backends that replace cuDNN's, which only a GPU can compile.
    # The calls of libraries such as cuBLAS, whose names XLA starts with "__", and of Pallas (Mosaic) kernels.
    row["calls"] = {name: float(times) for name, times in stats.calls.items() if name.startswith(("__", "mosaic"))}
    compiled_keys = ("compiled_memory_gib", "compiled_host_gib", "fits", "collectives", "kernels", "stand_ins", "calls")
    row["basis"] |= dict.fromkeys(compiled_keys, "compiled")
    # The compiled schedule is that of a busy GPU, so the bubble's share of the step is the estimate's.
    row["compiled_communication"] = modelled_exposure(train_step, text, gpu).share * (1 - row["bubble"])
    row["basis"]["compiled_communication"] = "modelled"


def _totals_by_collective(stats: HloStats) -> dict[str, CollectiveTotals]:
    """Adds up a step's calls and gigabytes for each collective, such as `all-gather`."""
    by_opcode: dict[str, CollectiveTotals] = {}
    for collective in stats.collectives:
        totals = by_opcode.setdefault(collective.kind, {"calls": 0.0, "gb": 0.0, "overlapped_gb": 0.0})
        totals["calls"] += collective.times
        totals["gb"] += collective.bytes / 1e9
        if collective.overlapped:
            totals["overlapped_gb"] += collective.bytes / 1e9
    return by_opcode
