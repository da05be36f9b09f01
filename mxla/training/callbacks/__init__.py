"""The interface of the training loop's callbacks, much like those of PyTorch Lightning.

`training/loop.py` calls the hooks. This package's modules use them for metrics, stopping, evaluation, checkpoints,
profiles and the start-up log. JAX dispatches a step without waiting for it, so most hooks run while the devices work.
In a *pause* the loop waits for the step to finish, so that a callback can evaluate or save its weights.
"""

import contextlib
import dataclasses
from typing import Any

# The values of `stop_reason` for a stop that the settings planned.
END_OF_PHASE = "the end of a phase (data.phases)"
STOP_INTERVAL = "train.stop_every"


@dataclasses.dataclass
class Step:
    """One turn of the training loop, as the callbacks see it."""

    number: int  # The step's number, from 1. A resumed run counts on.
    previous: int  # The steps done before this turn: `number - 1`, unless `train.skip_steps` lay between.
    batch_size: int  # Sequences in the global batch.
    is_first: bool  # Whether it is the first step since this process started or resumed the run.
    is_last: bool  # Whether it is the last step of the whole run.
    ends_stage: bool = False  # Whether it is the last step of a stage, or of the whole run.
    # The metrics that `Trainer.step` returned, such as `loss`. Reading one of its arrays waits for the devices.
    result: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Set in `after_step` to end the loop after this step. It must be the same on every rank.
    stop_reason: str | None = None

    @property
    def ends_loop(self) -> bool:
        return self.is_last or self.ends_stage or bool(self.stop_reason)

    def is_due(self, every: int | None) -> bool:
        """Whether this turn reaches a multiple of `every`, or has skipped over one. With 0 or None, it never does."""
        if not every:
            return False
        return self.number // every > self.previous // every


class Callback:
    """A side job of the training loop. Every rank calls the same hooks in the same order.

    A subclass overrides the hooks that it needs.
    """

    def on_start(self, cleanup: contextlib.ExitStack) -> None:
        """Runs before the first step. What it enters on `cleanup` is closed when the loop ends, also by an error."""

    def before_step(self, step: Step) -> None:
        """Runs before the step is dispatched. The devices may still be running the one before."""

    def after_step(self, step: Step) -> bool:
        """Runs on the host while the devices run the step, and returns whether the loop should pause after it.

        The answer must be the same on every rank.
        """
        return False

    def on_pause(self, step: Step) -> None:
        """Runs in every pause, whoever asked for it. The devices are idle, and the time counts for no step."""
