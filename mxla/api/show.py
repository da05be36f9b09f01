"""What `mxla data show` prints."""

from collections.abc import Iterator
from pathlib import Path

from mxla.api.run import Run
from mxla.checkpoint.store import Store
from mxla.checkpoint.tokenizer import tokenizer_for
from mxla.config import schedules
from mxla.data.sampling.datasets import Datasets
from mxla.data.sampling.show import LEGEND, marked_documents, printable
from mxla.errors import InputError
from mxla.formats.opening import open_model
from mxla.monitoring.progress import showing_log
from mxla.training import resume
from mxla.training.inheritance import given_in, kept_on_resume
from mxla.training.origin import follow_origin


def batch_as_text(path: Path, step: int) -> Iterator[str]:
    run = Run(path)
    config, checkpoint = run.config, Store(run.path).latest()
    if checkpoint:
        config = config.override(kept_on_resume(checkpoint, given_in(config)))
    train = config.train
    if step > train.steps:
        raise InputError(f"--step {step}: the run has {train.steps} steps.")
    with showing_log():
        tokenizer = tokenizer_for(config, checkpoint)
        data = Datasets(config, tokenizer, schedules.run_samples(train))
    if checkpoint and (change := resume.data_change(checkpoint, data.record)):
        raise InputError(f"The run's batches cannot be shown: {change}.")
    if checkpoint:
        resume.go_on_in(data, checkpoint)
    elif config.checkpoint.start_from:
        origin = open_model(config.checkpoint.start_from)
        taken_over = origin if config.checkpoint.take_over != "weights" else None
        follow_origin(data, config, origin, tokenizer, resume.counters(taken_over, resumes=False).samples)
    first, last = (schedules.run_samples(train, steps) for steps in (step - 1, step))
    data.origin(first)  # Refuses a step of the run that this one has taken over from.
    yield f"Step {step}: samples {first:,} to {last - 1:,}. {LEGEND}"
    for index in range(first, last):
        batch, source = data.batch([index]), data.origin(index)
        trained = f"{int(batch['loss_mask'].sum()):,} of {train.seq_len:,} tokens trained"
        yield f"\n=== row {index - first}, {trained}" + (f", from {printable(source)}" if source else "")
        yield "\n--- next example\n".join(marked_documents(batch, 0, tokenizer))
