"""Shows the batch of any step of a run as text, by opening the run's data as its trainer does.

This is `mxla data show`. A row is one sample of the batch, and its source is the one of `data.paths` that it is from.
"""

from collections.abc import Iterator
from pathlib import Path

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.store import Store
from mxla.checkpoint.tokenizer import tokenizer_for
from mxla.config import Config, schedules, stages
from mxla.data.sampling.datasets import Datasets
from mxla.data.sampling.show import LEGEND, printable
from mxla.errors import InputError
from mxla.formats.opening import open_model
from mxla.monitoring.progress import showing_log
from mxla.training import resume
from mxla.training.inheritance import given_in, settings_kept_on_resume
from mxla.training.origin import continue_origins_data
from mxla.training.rollouts.prompts import PromptData
from mxla.training.stages import changes, stage_datasets


def step_as_text(folder: Path, config: Config, step: int) -> Iterator[str]:
    """Yields the lines that show this step's rows, with their sources and the tokens that are trained on.

    `config` holds the settings that are saved in the run's `folder`, and `step` counts from 1. It raises an
    `InputError` for a step outside the run, or if the data has changed since the latest checkpoint.
    """
    store = Store(folder)
    checkpoint = store.latest()
    if checkpoint:
        # As on a resume, some settings that `config` does not state take the checkpoint's values.
        config = config.override(settings_kept_on_resume(checkpoint, given_in(config)))
    if step > config.train.steps:
        raise InputError(f"--step {step}: the run has {config.train.steps} steps.")
    # The last checkpoint of each stage is kept, so the first one from `step` on is of that step's stage.
    later = [saved for saved in store.checkpoints() if saved.record["step"] >= step]
    if later:
        checkpoint = later[-1]
    counters = resume.counters(checkpoint, resumes=True)
    is_other_stage = checkpoint and changes(checkpoint.config, stages.config_after(config, step - 1))
    if later and checkpoint and (is_other_stage or config.data.phases):
        config = checkpoint.config
    elif step > stages.last_step(config, counters.steps - 1):
        raise InputError(f"--step {step} lies in a stage of which the run has no checkpoint yet.")
    train = stages.config_after(config, step - 1).train
    start = schedules.run_samples(train, step - 1)  # The samples that the steps before this one have used.
    if counters.clock:
        start = counters.samples + (step - 1 - counters.steps) * train.batch_size
    stop = start + schedules.batch_size(train, start)
    if config.train.objective == "grpo":
        yield from _prompts_as_text(config, checkpoint, start, stop)
        return
    datasets = _datasets_of_run(config, checkpoint, resume.Counters(step - 1, start))
    # Called only for its error: a run that continues another's step count cannot show the steps before its own first.
    datasets.source_name(start)
    yield f"Step {step}: samples {start:,} to {stop - 1:,}. {LEGEND}"
    for index in range(start, stop):
        batch = datasets.batch([index])
        heading = f"\n=== row {index - start}, {int(batch['loss_mask'].sum()):,} of {train.seq_len:,} tokens trained"
        if source := datasets.source_name(index):
            heading += f", from {printable(source)}"
        yield heading
        yield "\n--- next example\n".join(datasets.row_as_text(batch, 0))


def _prompts_as_text(config: Config, checkpoint: Checkpoint | None, start: int, stop: int) -> Iterator[str]:
    """Yields the prompts of GRPO's completions from `start` to `stop`. The completions themselves are not kept."""
    with showing_log():
        prompts = PromptData.read(config, tokenizer_for(config, checkpoint)).fitting(config)
    if checkpoint and (change := resume.data_change(checkpoint, prompts.record)):
        raise InputError(f"The run's prompts cannot be shown: {change}.")
    size = config.grpo.group_size
    for index in range(start // size, stop // size):
        prompt = prompts.at(index, config.train.seed)
        yield f"=== {size} completions of {printable(prompt.where)}"
        yield printable(prompts.tokenizer.decode(prompt.ids.tolist(), special=True))


def _datasets_of_run(config: Config, checkpoint: Checkpoint | None, start: resume.Counters) -> Datasets:
    """Opens the datasets of the step after `start`, with each source beginning where the run's trainer began it."""
    with showing_log():
        tokenizer = tokenizer_for(config, checkpoint)
        datasets = stage_datasets(config, start, tokenizer)
    config = stages.config_after(config, start.steps)
    if checkpoint:
        if change := resume.data_change(checkpoint, datasets.record):
            raise InputError(f"The run's batches cannot be shown: {change}.")
        resume.restore_data_position(datasets, checkpoint)
    elif config.checkpoint.start_from:
        # The run has saved nothing yet, so its start follows from the model that it was started `--from`. Unless it
        # takes only that model's weights, it also continues that model's count of samples.
        origin = open_model(config.checkpoint.start_from)
        taken_over = origin if config.checkpoint.take_over != "weights" else None
        first_sample = resume.counters(taken_over, resumes=False).samples
        continue_origins_data(datasets, config, origin, tokenizer, first_sample=first_sample)
    return datasets
