"""What `mxla plan` does, and the layout that `mxla train` can take from it."""

import collections
import math
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mxla.cluster.gpus import HOST_GIB, Gpu, parse_gpus
from mxla.config import Config
from mxla.config.root import Overrides, parse_overrides, presets
from mxla.config.schedules import run_samples, steps_for
from mxla.config.settling import resolve_vocabulary
from mxla.config.sources import config_sources, user_set_keys
from mxla.config.training import LENGTHS, token_count
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.errors import InputError
from mxla.kernels.fp8.scaling import Recipe
from mxla.kernels.target import Target
from mxla.models.flops import flops_per_token
from mxla.planning.plans import Plan
from mxla.planning.search import Estimate, Search, unchosen

_SHOWN, _MOST_COMPILED = 10, 3


def plan(
    config: Config | str | os.PathLike[str] | None = None,
    *,
    gpus: str,
    model: str | None = None,
    tokens: float | str | None = None,
    price: float | None = None,
    compile: bool = False,
    hlo: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
) -> Plan:
    """Ranks the layouts of these GPUs, such as `64xH100`. Settings that are given, but not a preset's, stay fixed.

    `tokens` is the length of the run, and `price` the dollars for an hour of one GPU. `compile` compiles the best
    layout's real step, and `hlo` also writes it to that file.
    """
    count, gpu = parse_gpus(gpus)
    if config is None and model is None:
        raise InputError("There is no model to plan for: give --model PRESET or a YAML file.")
    if hlo is not None and not Path(hlo).expanduser().absolute().parent.is_dir():
        raise InputError(f"Cannot write {hlo}: its folder does not exist.")
    held = user_set_keys(overrides, model, config)
    settings = with_vocabulary(Config.from_settings(*config_sources(model, config), unchosen(held), overrides))
    if settings.precision.compute == "fp8":
        Recipe.of(settings.precision.fp8, Target.planned(gpu), history=True).check_experts(settings.kernels.moe)
    train, search = settings.train, Search(settings, gpu, held)
    step_tokens = train.batch_size * train.seq_len
    if tokens is not None and (other := [name for name in LENGTHS if name in parse_overrides(overrides)]):
        raise InputError(f"Give --tokens or {other[0]}, not both: each is the length of the run.")
    if tokens is None and train.epochs:
        raise InputError("A plan reads no data, so it cannot count train.epochs: give --tokens in its place.")
    total = (train.tokens or run_samples(train) * train.seq_len) if tokens is None else token_count(tokens)
    length = {} if tokens is None else {"train.steps": steps_for(train, -(-total // train.seq_len))}
    if not 0 <= (price := gpu.dollars if price is None else price) < math.inf:
        raise InputError(f"The price is {price}: give the dollars for an hour of one GPU.")
    flops = flops_per_token(settings.model, train.seq_len)

    def row(estimate: Estimate) -> dict[str, Any]:
        seconds, chosen = sum(estimate.time), as_overrides(estimate.settings)
        hours, speed = total / step_tokens * seconds / 3600, step_tokens / seconds / count
        figures = {
            "memory_gib": sum(estimate.memory.values()),
            "memory_parts_gib": estimate.memory,
            "host_gib": estimate.host,
            "fits": estimate.fits,
            "kernels": estimate.kernels,
            "step_seconds": seconds,
            "communication": estimate.time.communication / seconds,
            "bubble": estimate.time.bubble / seconds,
            "tokens_per_second_per_gpu": speed,
            "tflops_per_gpu": speed * flops / 1e12,
            "days": hours / 24,
            "dollars": hours * count * price,
        }
        given = {name: x for name, x in parse_overrides(overrides).items() if name not in estimate.settings}
        command = _command(config, model, [*as_overrides(given | length), *chosen])
        return {"overrides": chosen, "command": command, **figures, "basis": dict.fromkeys(figures, "estimated")}

    layouts = [row(estimate) for estimate in search.ranked(count)[:_SHOWN]]
    if compile or hlo is not None:
        for layout in layouts[: _MOST_COMPILED if layouts[0]["fits"] else 1]:
            figures = _compiled(settings.override(layout["overrides"]), count, gpu, hlo)
            layout |= figures | {"basis": layout["basis"] | dict.fromkeys(figures, "compiled")}
            if layout["fits"]:
                break
        layouts.sort(key=lambda layout: not layout["fits"])
    counts = {
        "parameters": search.shapes.parameters,
        "active_parameters": search.shapes.active_parameters,
        "mtp_parameters": search.shapes.mtp_parameters,
        "flops_per_token": flops,
        "flops": flops * total,
    }
    fewest = None if layouts[0]["fits"] else search.fewest_gpus(count)
    given = {"gpu": gpu.name, "gpus": count, "budget_gib": gpu.budget_gib, "tokens": total, "price": price}
    basis = dict.fromkeys(counts, "counted") | {"fewest_gpus": "estimated"}
    return Plan({**given, **counts, "fewest_gpus": fewest, "basis": basis, "layouts": layouts}, settings)


def with_vocabulary(config: Config) -> Config:
    return resolve_vocabulary(config, 1 if config.model.vocab_size else load_tokenizer(config.data).size)


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={'null' if x is None else list(x) if isinstance(x, tuple) else x}" for name, x in settings.items()]


def _command(config: Any, model: str | None, overrides: list[str]) -> str:
    if isinstance(config, Config):
        source = ["CONFIG.yaml"]
    else:
        source = [] if config is None else ["--model"] * (config in presets()) + [os.fspath(config)]
        source += ["--model", model] if model else []
    return shlex.join(["mxla", "train", *source, "--data", "DATA", "--out", "RUN", *overrides])


def _compiled(config: Config, count: int, gpu: Gpu, hlo: str | os.PathLike[str] | None) -> dict[str, Any]:
    # Flax and the kernels take seconds to import, which an estimate must not wait for.
    from mxla.cluster.devices import find_devices
    from mxla.planning.aot_compile import compile_for, hlo_stats, stand_ins
    from mxla.training.kernels import untried_kernels
    from mxla.training.memory_check import memory_bytes

    find_devices(local=True)
    program, step = compile_for(config, count, gpu)
    text, memory, sizes = step.as_text() or "", memory_bytes(step) / 2**30, step.memory_analysis()
    assert sizes is not None
    if hlo is not None:
        Path(hlo).expanduser().write_text(text)
    found, kernels = hlo_stats(program, text), untried_kernels(program)
    collectives: dict[str, dict[str, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for x in found.collectives:
        own = collectives[x.kind]
        own["calls"] += x.times
        own["gb"] += x.bytes / 1e9
        own["overlapped_gb"] += x.bytes / 1e9 * x.overlapped
    host = (sizes.host_argument_size_in_bytes + sizes.host_temp_size_in_bytes) / 2**30
    return {
        "compiled_memory_gib": memory,
        "compiled_host_gib": host,
        "fits": memory <= gpu.budget_gib and host <= HOST_GIB,
        "collectives": {kind: dict(own) for kind, own in collectives.items()},
        "kernels": {name: getattr(kernels, name) for name in program.kernel_shapes},
        "stand_ins": stand_ins(program),
        "calls": {name: float(times) for name, times in found.calls.items() if name.startswith(("__", "mosaic"))},
    }
