"""The settings of the objectives for post-training, which `train.objective` selects. The defaults are TRL's."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mxla.config.on_resume import OnResume
from mxla.config.section import Count, NonNegative, Number, OneOrMany, Positive, Section

MOST_ROLLOUT_SLOTS = 256  # The completions that one of GRPO's engines samples at a time.


class DpoConfig(Section):
    """Direct preference optimization (`train.objective=dpo`)."""

    beta: Annotated[Positive, OnResume.INHERITED] = 0.1
    """Scale of the implicit reward. A larger one keeps the model closer to the one that it started from."""


class DistillConfig(Section):
    """Distillation from a teacher's logits (`train.objective=distill`)."""

    teacher: Annotated[Annotated[str, Field(min_length=1)] | None, OnResume.INHERITED] = None
    """The teacher: any saved decoder with the same vocabulary."""
    divergence: Annotated[Literal["forward", "reverse"], OnResume.INHERITED] = "forward"
    """`forward` is KL(teacher, student), and `reverse` is KL(student, teacher)."""
    temperature: Annotated[Positive, OnResume.INHERITED] = 1.0
    """Divides both models' logits in the divergence, which is not multiplied by its square."""
    cross_entropy: Annotated[float, Field(ge=0, lt=1), Number, OnResume.INHERITED] = 0.0
    """Share of the loss that is the usual cross-entropy on the labels. The divergence has the rest."""
    tensor: Annotated[Count | None, OnResume.FREE] = None
    """The teacher's tensor parallelism. Default: the student's."""
    expert: Annotated[Count, OnResume.FREE] = 1
    """The teacher's expert parallelism."""
    fsdp: Annotated[Count | None, OnResume.FREE] = None
    """The ranks over which FSDP shards the teacher. Default: as many of the other devices as its sizes allow."""


class GrpoConfig(Section):
    """Group relative policy optimization and its variants (`train.objective=grpo`)."""

    reward: Annotated[tuple[str, ...], OneOrMany, OnResume.INHERITED] = ()
    """Reward functions in TRL's signature, each as `file.py:function` or `module:function`."""
    reward_weights: Annotated[tuple[Annotated[float, Number], ...], OneOrMany, OnResume.INHERITED] = ()
    """Weight of each function in the summed reward. Default: 1."""
    group_size: Annotated[int, Field(ge=2), Number, OnResume.INHERITED_AND_FIXED] = 8
    """Completions of each prompt (TRL's `num_generations`). A step has `train.batch_size` completions in all."""
    max_new_tokens: Annotated[Count, OnResume.INHERITED] = 512
    """The most tokens in a completion (TRL's `max_completion_length`)."""
    temperature: Annotated[Positive, OnResume.INHERITED] = 1.0
    """Temperature of the rollouts, and of the log probabilities in the loss."""
    loss: Annotated[Literal["dapo", "grpo", "dr_grpo"], OnResume.INHERITED] = "dapo"
    """Divide the loss by the step's tokens, by each completion's length, or by `max_new_tokens` (TRL's `loss_type`)."""
    scale_rewards: Annotated[Literal["group", "batch", "none"], OnResume.INHERITED] = "group"
    """Divide the advantages by the standard deviation of their group's rewards, of the step's, or by nothing."""
    beta: Annotated[NonNegative, OnResume.INHERITED] = 0.0
    """Weight of the KL divergence from the starting model."""
    mask_truncated: Annotated[bool, OnResume.INHERITED] = False
    """Leave the completions that reach `max_new_tokens` without an end out of the loss, as DAPO does."""
    iterations: Annotated[Count, OnResume.INHERITED] = 1
    """Optimizer updates on each step's rollouts (TRL's `num_iterations`)."""
    epsilon: Annotated[Positive, OnResume.INHERITED] = 0.2
    """From the second update on, the ratio to the probabilities of the first is clipped below `1 - epsilon`."""
    epsilon_high: Annotated[Positive | None, OnResume.INHERITED] = None
    """It is clipped above `1 + epsilon_high`. Default: `epsilon`. DAPO's is 0.28."""
    ratio: Annotated[Literal["token", "sequence"], OnResume.INHERITED] = "token"
    """Take that ratio for each token or, as GSPO does, its geometric mean over the completion."""
    correction: Annotated[
        Literal["sequence_mask", "sequence_truncate", "token_mask", "token_truncate", "none"], OnResume.INHERITED
    ] = "sequence_mask"
    """Weight the loss by the trainer's probability over the sampler's, and mask or truncate that above the cap."""
    correction_cap: Annotated[float, Field(gt=1), Number, OnResume.INHERITED] = 3.0
    """The largest such weight."""
    tensor: Annotated[Count | None, OnResume.FREE] = None
    """Devices of one engine that samples. Default: the fewest on which the weights take a third of the memory."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError(f"there are {len(self.reward)} rewards, but {len(self.reward_weights)} reward_weights")
        self._only_with(self.correction != "none", "a correction", "correction_cap")
        # In the first update, the ratio is 1.
        return self._only_with(self.iterations > 1, "iterations of 2 or more", "epsilon", "epsilon_high", "ratio")
