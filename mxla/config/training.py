"""How the network is trained."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from mxla.config.families import Part
from mxla.config.section import Count, Fraction, Natural, NonNegative, OneOrMany, Positive, Section, Span
from mxla.errors import InputError

Role = Literal["matrix", "embedding", "norm", "bias", "adapter", "convolution"]

# What a layer keeps for its backward pass, by `train.recompute`.
KEPT = {"none": ("inputs", "projections", "mixers"), "selective": ("inputs", "mixers"), "full": ("inputs",)}


LENGTHS = ("train.steps", "train.epochs", "train.tokens")  # Ways to say one thing.
_DEFAULT_STEPS = 1000
_SUFFIXES = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}


def token_count(value: Any) -> int:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)(E\+?\d\d?)? ?([KMBGT]?)", str(value).strip().upper().replace("_", ""))
    if not found or not 1 <= (count := float(found[1] + (found[2] or "")) * _SUFFIXES[found[3]]) <= 1e18:
        raise InputError(f"{value!r} is no number of tokens from 1 to 1e18: write one such as 300B, 1.5T or 2e12.")
    return round(count)


def _as_ranges(value: Any) -> list[str]:
    ranges = [part.strip() for item in value for part in str(item).split(",")]
    for text in ranges:
        found = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", text)
        if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
            raise ValueError(f"{text!r} is no step or range of steps: write 7 or 101-120, counting from 1")
    return ranges


Steps = Annotated[tuple[str, ...], BeforeValidator(_as_ranges), OneOrMany]


def covers(ranges: Steps, step: int) -> bool:
    return any(int(text.partition("-")[0]) <= step <= int(text.rpartition("-")[2]) for text in ranges)


class RampupConfig(Section):
    start: Count
    """Batch size of the first step."""
    increment: Count
    """Sequences added at each rise."""
    samples: Count
    """Sequences consumed by the time `train.batch_size` is reached."""


class TrainConfig(Section):
    steps: Count = _DEFAULT_STEPS
    """Optimizer steps of the whole run. With `--from`, the default is 3 epochs of examples or 1 of text."""
    epochs: Positive | None = Field(default=None, le=1e9)
    """In its place: passes over the training data. They are rounded up to whole steps."""
    tokens: Annotated[int, BeforeValidator(token_count)] | None = None
    """In its place: tokens of the whole run, such as `300B`. They are rounded up to whole steps."""
    seq_len: Count = 1024
    """Tokens in a sequence. With `--from`, the default fits the data, up to the model's context."""
    batch_size: Count = 8
    """Sequences in a step, over all devices."""
    micro_batch_size: Count | None = None
    """Sequences that one data-parallel rank takes at a time. Default: its whole share, or less in a pipeline."""
    rampup: RampupConfig | None = None
    seed: Natural = Field(default=0, lt=2**32)
    """Seeds the weights, the order of samples and dropout."""
    loss_average: Literal["token", "microbatch"] = "token"
    """Mean over the batch's live targets, or Megatron's mean of microbatch means."""
    frozen: Annotated[tuple[Part, ...], OneOrMany] = ()
    """Parts that stay as they are, and get no adapters: `encoder`, `projector`, `cross_attention`, `decoder`."""
    recompute: Literal["none", "selective", "full"] = "none"
    """What the backward pass computes again: no matmul; all but attention and Mamba's scan; each whole layer."""
    scan_layers: bool | None = None
    """Compile one layer and loop over it. Default: on, except on one GPU, or one CPU with up to 4 layers."""
    cuda_graphs: bool = True
    """On a GPU, launch the step as CUDA graphs."""
    deterministic: bool = False
    """On a GPU, use only operations that repeat bit for bit, as a CPU always does."""
    time_limit_minutes: Positive | None = None
    """Save and stop in time to be done after so long, counted from each start."""
    stop_every: Count | None = None
    """Save and stop after each multiple of this step."""
    max_skipped: Count = 10
    """The run stops after so many steps in a row that are not finite."""
    skip_steps: Steps = ()
    """Steps, such as `101-120`, whose batches are passed over. The schedules move on."""
    rerun_suspects: bool = False
    """Run each step twice that spikes or is not finite, and compare. The host then waits for every step."""
    rerun_steps: Steps = ()
    """Steps to run twice in any case."""

    @property
    def reruns(self) -> bool:
        return bool(self.rerun_suspects or self.rerun_steps)

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        lengths = [name for name in ("epochs", "tokens") if getattr(self, name)]
        if self.steps != _DEFAULT_STEPS:  # A file of all settings states the default too.
            lengths.insert(0, "steps")
        if len(lengths) > 1:
            raise ValueError(f"{lengths[0]} and {lengths[1]} are both the length of the run: give one")
        return self

    @model_validator(mode="after")
    def _ends_on_a_step(self) -> Self:
        if covers(self.skip_steps, self.steps) and not (self.epochs or self.tokens):
            raise ValueError(f"skip_steps has the last step: lower steps={self.steps} instead")
        return self

    @model_validator(mode="after")
    def _rampup_fits(self) -> Self:
        ramp = self.rampup
        if ramp and (ramp.start >= self.batch_size or (self.batch_size - ramp.start) % ramp.increment):
            raise ValueError(
                f"rampup cannot go from start={ramp.start} to batch_size={self.batch_size} "
                f"in rises of increment={ramp.increment}: change one"
            )
        return self


class LoraConfig(Section):
    rank: Count
    """Rank of each projection's update. Setting it turns LoRA on."""
    alpha: Positive | None = None
    """The update is scaled by `alpha / rank`. Default: twice the rank."""
    targets: Annotated[tuple[Literal["qkv", "out", "up", "down"], ...], OneOrMany, Field(min_length=1)] = (
        "qkv",
        "out",
        "up",
        "down",
    )
    """Projections that get an adapter: attention's `qkv` and `out`, `up` and `down` of MLPs and Mamba."""
    unfrozen: Annotated[tuple[Literal["embedding", "norm", "bias"], ...], OneOrMany] = ()
    """Roles of weights that are trained in full, out of `embedding` (with the head), `norm` and `bias`."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


class MuonConfig(Section):
    momentum: Fraction = 0.95
    """Decay of the momentum."""
    nesterov: bool = True
    """Look ahead along it."""
    iterations: Count = Field(default=5, le=100)
    """Newton-Schulz iterations that make the update orthogonal."""
    rms: Positive = 0.2
    """Root mean square of an orthogonal update. 0.2 is about AdamW's, so that its rates carry over."""


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """`muon` takes the layers' matrices, and leaves the other weights to AdamW."""
    muon: MuonConfig = MuonConfig()
    lr: NonNegative = 3e-4
    """Peak learning rate. With `--from`, the default is 2e-5, or 2e-4 with LoRA."""
    initial_lr: NonNegative = 0.0
    """Learning rate of the first step of the warm-up."""
    min_lr: NonNegative | None = None
    """Learning rate after the decay. Default: a tenth of `lr`."""
    embedding_lr: NonNegative | None = None
    """Peak learning rate of the token embedding and the head, on the same schedule. Default: `lr`."""
    embedding_min_lr: NonNegative | None = None
    """Their rate after the decay. Default: that of the other weights."""
    start_step: Span = 0
    """Step after which the schedules of the rate and the weight decay begin. Their lengths count from there."""
    warmup_steps: Span = 0
    """Steps of linear warm-up; with `--from`, by default 3% of the run. The schedules' lengths may be fractions."""
    decay_steps: Annotated[Span, Field(gt=0)] | None = None
    """Step at which the decay ends, warm-up included. Default: the end of the run."""
    schedule: Literal["cosine", "linear", "inverse_sqrt", "wsd", "constant"] = "cosine"
    """Shape of the decay."""
    wsd_steps: Annotated[Span, Field(gt=0)] | None = None
    """`wsd`: length of the final decay. Default: a fifth of `decay_steps`."""
    wsd_shape: Literal["linear", "cosine", "exponential", "minus_sqrt"] = "linear"
    """`wsd`: shape of the final decay."""
    beta1: Fraction = 0.9
    """Adam's decay of the first moment."""
    beta2: Fraction = 0.95
    """Adam's decay of the second moment."""
    epsilon: Positive = 1e-8
    """Added to the root of the second moment."""
    clip_norm: Positive | None = 1.0
    """Largest global norm of the gradient; `null` turns clipping off."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. With `--from`, the default is 0."""
    decayed: Annotated[tuple[Role, ...], OneOrMany] = ("matrix", "embedding", "adapter", "convolution")
    """Roles that decay. `adapter` is LoRA's and `convolution` Mamba's; left are `norm`, and `bias` with dt, A and D."""
    final_weight_decay: NonNegative | None = None
    """Value to which the weight decay moves. Default: it stays constant."""
    weight_decay_shape: Literal["linear", "cosine"] = "linear"
    """Shape of that move."""
    weight_decay_steps: Annotated[Span, Field(gt=0)] | None = None
    """Length of that move. Default: the whole run."""

    @property
    def floor(self) -> float:
        return self.lr / 10 if self.min_lr is None else self.min_lr

    @property
    def of_embeddings(self) -> Self | None:
        if self.embedding_lr is None:
            return None
        floor = self.floor if self.embedding_min_lr is None else self.embedding_min_lr
        return self.model_copy(update={"lr": self.embedding_lr, "min_lr": floor})

    @model_validator(mode="after")
    def _fits_schedule(self) -> Self:
        if self.min_lr is not None and self.min_lr > self.lr:
            raise ValueError(f"min_lr={self.min_lr} exceeds lr={self.lr}: lower min_lr")
        if (own := self.of_embeddings) and own.floor > own.lr:
            raise ValueError(f"the embeddings' rate would rise from {own.lr} to {own.floor}: lower embedding_min_lr")
        self._only_with(own is not None, "embedding_lr", "embedding_min_lr")
        self._only_with(self.name == "muon", "name=muon", "muon")
        self._only_with(self.schedule == "wsd", "schedule=wsd", "wsd_steps", "wsd_shape")
        self._only_with(self.warmup_steps > 0, "warmup_steps", "initial_lr")
        moves = self.final_weight_decay is not None
        return self._only_with(moves, "final_weight_decay", "weight_decay_shape", "weight_decay_steps")
