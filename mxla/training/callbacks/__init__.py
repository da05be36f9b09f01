"""The training loop's side jobs: metrics, stopping, evaluation, checkpoints, profiles and the start-up log."""

import contextlib
import dataclasses
from typing import Any


@dataclasses.dataclass
class Step:
    """One turn of the training loop, as the callbacks see it."""

    number: int  # From 1, over all the run's starts.
    previous: int  # The steps done before this turn: `number - 1`, unless steps were skipped in between.
    batch_size: int  # Rows in the global batch.
    is_first: bool  # Since this process started.
    is_last: bool  # Of the whole run.
    # What `Trainer.step` returned. Reading one of its arrays waits for the devices.
    result: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Set in `after_step` to end the loop after this step. It must be the same on every rank.
    stop_reason: str | None = None

    @property
    def ends_loop(self) -> bool:
        return self.is_last or bool(self.stop_reason)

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
