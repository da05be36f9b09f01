"""Scores `eval.tasks` during a run, with an engine on the run's own mesh and a copy of its weights."""

from typing import TYPE_CHECKING

from mxla.errors import InputError
from mxla.inference.building import build_decode_step, kernels_for, limits_for
from mxla.inference.engine import Engine
from mxla.inference.prompts import Prompts
from mxla.training.train_step import build_sharded_models

if TYPE_CHECKING:
    from mxla.training.trainer import Trainer

_SLOTS = 32
_CACHE_TOKENS = 2**15  # The train state stays on the devices, so the KV cache may not take all the memory that is left.


def task_scores(trainer: "Trainer") -> dict[str, float]:
    """Returns each metric of each task as `task/TASK/METRIC`. Every process must call it."""
    if not trainer.tasks:
        return {}
    assert trainer.tokenizer is not None
    train_step = trainer.train_step
    config = trainer.config.override({"train.scan_layers": False, "offload.activations": ()})
    model, _ = build_sharded_models(config, train_step.layout, train_step.mesh, train_step.target, trains=False)

    def build_engine(length: int) -> Engine:
        kernels = kernels_for(config, model, trial=trainer.job.group.size == 1)
        limits = limits_for(config, kernels.target, length, _SLOTS)
        decode_step = build_decode_step(model, kernels, limits, max(length, _CACHE_TOKENS))
        weights = train_step.sharded_model.restacked(trainer.state.weights, model)
        assert trainer.tokenizer is not None
        return Engine(decode_step, weights, trainer.tokenizer, ahead=kernels.target.gpu)

    tokenizer = trainer.tokenizer
    metadata = trainer.export_metadata
    start = tokenizer.start if config.data.add_start else ()
    prompts = Prompts(tokenizer, config.model.vocabulary, start, metadata.stops or [tokenizer.end])
    try:
        with trainer.job.timers("evaluate"):
            scores = trainer.tasks.score(build_engine, prompts, config.model.max_positions or metadata.context)
    except InputError as error:  # Such as an example that is too long. It must not cost the steps since the last save.
        trainer.events.log("tasks", trainer.steps_done, f"step {trainer.steps_done} has no task scores: {error}")
        return {}
    return {f"task/{task}/{metric}": value for task, metrics in scores.items() for metric, value in metrics.items()}
