"""The `train`, `lora` and `optimizer` sections.

Each section is a frozen pydantic model, and the string under a setting is its text in the manual. Flags in parentheses,
such as `--clip-grad`, are Megatron's. `--from` is mxla's option to fine-tune a saved model. The defaults "with
`--from`" are not in this file: `training/resolving.py` and `training/inheritance.py` fill them in.

Every setting needs an `OnResume` marker, which says what a resumed run does with it. `FREE` may change, `FIXED` may
not, and `INHERITED` takes the checkpoint's value if the user leaves it out. `INHERITED_AND_FIXED` does both.
`FIXED_AND_INHERITED_WITH_LORA` is inherited only if the user gives some `lora` setting again.
`INHERITED_IF_FINE_TUNING_DEFAULT` may change, and is inherited only where it is 1 in a run that has `--from`.

`Count` is an integer from 1 and `Natural` one from 0, `Fraction` is in [0, 1), and `Span` is a number of steps that may
be fractional. `OneOrMany` accepts a single value in place of a list.
"""

import itertools
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from mxla.config.families import Part
from mxla.config.on_resume import OnResume
from mxla.config.section import Count, Fraction, Natural, NonNegative, OneOrMany, Positive, Section, Span
from mxla.errors import InputError

# What a weight is, as in `nnx.Param(value, role="norm")`. `optimizer.decayed` lists the roles that decay.
Role = Literal["matrix", "embedding", "norm", "bias", "adapter", "convolution"]

# `lora_targets.py` gives these their meanings. The first four are mxla's names, and the others PEFT's.
LoraTarget = Literal[
    "qkv", "out", "up", "down",
    "all-linear", "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj",
    "qkv_proj", "gate_up_proj", "c_attn", "c_proj", "c_fc",
    "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj",
    "w1", "w2", "w3", "experts.gate_up_proj", "experts.up_proj", "experts.down_proj",
    "shared_expert_gate", "fc1_latent_proj", "fc2_latent_proj",
    "in_proj", "out_proj", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba",
]  # fmt: skip

MuonCoefficients = Literal["simple", "quintic", "polar_express", "cans", "aol", "deepseekv4"]

# The activations that a layer saves for its backward pass, by `train.recompute`. `inputs` is the layer's input,
# `projections` are the outputs of its matmuls, and `mixers` are the outputs of attention and of Mamba's scan.
# `kernels/remat.py` marks activations with these three names, and `planning/memory.py` estimates their sizes.
SAVED_ACTIVATIONS = {
    "none": ("inputs", "projections", "mixers"),
    "selective": ("inputs", "mixers"),
    "full": ("inputs",),
}

# The three ways to give a run's length.
LENGTH_SETTINGS = ("train.steps", "train.epochs", "train.tokens")
_DEFAULT_STEPS = 1000
_SUFFIXES = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}


def token_count(value: Any) -> int:
    """Parses a number of tokens, such as `300B`, `1.5T` or `2e12`."""
    text = str(value).strip().upper().replace("_", "")
    match = re.fullmatch(r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:E\+?\d\d?)?) ?(?P<suffix>[KMBGT]?)", text)
    count = float(match["number"]) * _SUFFIXES[match["suffix"]] if match else 0
    if not 1 <= count <= 1e18:
        raise InputError(f"{value!r} is no number of tokens from 1 to 1e18: write one such as 300B, 1.5T or 2e12.")
    return round(count)


def _as_ranges(value: Any) -> list[str]:
    """Splits items such as `7,101-120` at their commas, and checks that each piece is a step or a range of steps."""
    ranges = [piece.strip() for item in value for piece in str(item).split(",")]
    for text in ranges:
        match = re.fullmatch(r"(?P<first>[0-9]+)(?:-(?P<last>[0-9]+))?", text)
        if not match or not 0 < int(match["first"]) <= int(match["last"] or match["first"]):
            raise ValueError(f"{text!r} is no step or range of steps: write 7 or 101-120, counting from 1")
    return ranges


# Steps and inclusive ranges of steps, counted from 1, such as `("7", "101-120")`.
Steps = Annotated[tuple[str, ...], BeforeValidator(_as_ranges), OneOrMany]


def includes_step(ranges: Steps, step: int) -> bool:
    """Returns whether any of the ranges includes this step."""
    for text in ranges:
        first, _, last = text.partition("-")
        if int(first) <= step <= int(last or first):
            return True
    return False


class RampupConfig(Section):
    """A ramp-up of the global batch size at the start of training: in equal rises, or through listed `sizes`."""

    start: Count | None = None
    """Global batch size at the first step of the batch size ramp-up (`--rampup-batch-size`)."""
    increment: Count | None = None
    """Number of sequences by which the global batch size grows at each increase of the ramp-up."""
    samples: Count | None = None
    """Number of sequences over which the batch size ramps up to `train.batch_size`."""
    sizes: tuple[tuple[Count, Count], ...] = ()
    """Instead of equal rises: pairs `[batch size, until this many sequences]` (`--step-batch-size-schedule`)."""

    @property
    def end(self) -> int:
        """The number of consumed sequences from which on every batch is full."""
        return self.samples or self.sizes[-1][1]

    @property
    def units(self) -> dict[str, int]:
        """The numbers that a microbatch of all ranks must divide to divide every batch, by their settings' names."""
        if self.start and self.increment:
            return {"train.rampup.start": self.start, "train.rampup.increment": self.increment}
        return {f"train.rampup.sizes[{index}]": size for index, (size, _) in enumerate(self.sizes)}

    def batch_size(self, samples: int, full: int) -> int:
        """Returns the size of the batch that follows `samples` sequences, on the way to the size `full`."""
        if not (self.start and self.increment):
            return next((size for size, until in self.sizes if samples < until), full)
        if samples > self.end:
            return full
        samples_per_increment = self.end / ((full - self.start) // self.increment)
        return self.start + self.increment * int(samples / samples_per_increment)

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        self._only_with(not self.sizes, "an empty sizes", "start", "increment", "samples")
        missing = [name for name in ("start", "increment", "samples") if getattr(self, name) is None]
        if missing and not self.sizes:
            raise ValueError(f"train.rampup.{missing[0]} is missing: set it, or list the sizes")
        if any(later <= earlier for (_, earlier), (_, later) in itertools.pairwise(self.sizes)):
            raise ValueError("each pair of sizes must hold until more sequences than the one before")
        return self


class TrainConfig(Section):
    """The length of the run, its batches, and how each training step is executed."""

    steps: Annotated[Count, OnResume.INHERITED] = _DEFAULT_STEPS
    """Length of the run in optimizer steps. With `--from`, the default is 3 epochs of SFT examples or 1 of text."""
    epochs: Annotated[Positive | None, OnResume.FREE] = Field(default=None, le=1e9)
    """Length of the run in passes over the training data, instead of `steps`. It is rounded up to whole steps."""
    tokens: Annotated[Annotated[int, BeforeValidator(token_count)] | None, OnResume.FREE] = None
    """Length of the run in tokens, such as `300B`, instead of `steps`. It is rounded up to whole steps."""
    seq_len: Annotated[Count, OnResume.INHERITED_AND_FIXED_IN_MEGATRON_ORDER] = 1024
    """Sequence length in tokens. With `--from`, the default fits the data, up to the model's context length."""
    batch_size: Annotated[Count, OnResume.INHERITED] = 8
    """Global batch size: the number of sequences in one optimizer step, over all devices."""
    micro_batch_size: Annotated[Count | None, OnResume.INHERITED_IF_FINE_TUNING_DEFAULT] = None
    """Sequences in a data-parallel rank's microbatch. Default: its whole share, but less in a pipeline or GRPO."""
    rampup: Annotated[RampupConfig | None, OnResume.INHERITED_AND_FIXED] = None
    seed: Annotated[Natural, OnResume.FIXED] = Field(default=0, lt=2**32)
    """Random seed for the initial weights, the order of the samples and dropout."""
    objective: Annotated[Literal["cross_entropy", "dpo", "distill", "grpo"], OnResume.INHERITED_AND_FIXED] = (
        "cross_entropy"
    )
    """What the run minimizes. Each objective but `cross_entropy` has a section of its own."""
    loss_average: Annotated[Literal["token", "microbatch"], OnResume.INHERITED] = "token"
    """Average the loss over the batch's unmasked tokens, or take Megatron's mean of the microbatches' means."""
    z_loss: Annotated[NonNegative, OnResume.INHERITED] = 0.0
    """Weight of the output's z-loss, the mean square of the logits' log-sum-exp. PaLM's is 1e-4."""
    frozen: Annotated[tuple[Part, ...], OneOrMany, OnResume.FIXED] = ()
    """Model parts that are not trained and get no adapters: `encoder`, `projector`, `cross_attention`, `decoder`."""
    recompute: Annotated[Literal["none", "selective", "full"], OnResume.FREE] = "none"
    """Activation recomputation: of no matmul, of all but attention and Mamba's scan, or of each whole layer."""
    scan_layers: Annotated[bool | None, OnResume.FREE] = None
    """Compile one layer and loop over it. Default: on, except on one GPU, or on one CPU with up to 4 layers."""
    cuda_graphs: Annotated[bool, OnResume.FREE] = True
    """On a GPU, launch the training step as CUDA graphs."""
    deterministic: Annotated[bool, OnResume.FREE] = False
    """On a GPU, use only operations that are bitwise reproducible. A run on a CPU always is."""
    time_limit_minutes: Annotated[Positive | None, OnResume.FREE] = None
    """Save and exit in time to finish within this many minutes of each start (`--exit-duration-in-mins`)."""
    stop_every: Annotated[Count | None, OnResume.FREE] = None
    """Save and exit after each multiple of this step (Megatron's `--exit-interval`)."""
    max_skipped: Annotated[Count, OnResume.FREE] = 10
    """Stop the run after this many consecutive steps were skipped for a loss or gradient that is not finite."""
    skip_steps: Annotated[Steps, OnResume.INHERITED] = ()
    """Steps whose batches are skipped, such as `101-120` (`--iterations-to-skip`). The schedules still advance."""
    spike_sigmas: Annotated[Positive | None, OnResume.INHERITED] = None
    """Skip a step whose gradient norm is this many standard deviations above the last 128 steps', such as 6."""
    rerun_suspects: Annotated[bool, OnResume.FREE] = False
    """Rerun each step that spikes or is not finite, and compare the results. The host then waits for every step."""
    rerun_steps: Annotated[Steps, OnResume.FREE] = ()
    """Steps to run twice and compare, even if they look normal."""

    @property
    def reruns(self) -> bool:
        """Whether any step may be run twice to compare the results."""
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
        """Checks that the run's last step is not skipped."""
        if includes_step(self.skip_steps, self.steps) and not (self.epochs or self.tokens):
            raise ValueError(f"skip_steps has the last step: lower steps={self.steps} instead")
        return self

    @model_validator(mode="after")
    def _rampup_fits(self) -> Self:
        """Checks that the ramp-up stays below `batch_size`, and reaches it in whole increments."""
        ramp = self.rampup
        if ramp and any(size >= self.batch_size for size, _ in ramp.sizes):
            raise ValueError(f"rampup.sizes must stay below the final batch_size={self.batch_size}")
        if not (ramp and ramp.start and ramp.increment):
            return self
        if ramp.start >= self.batch_size or (self.batch_size - ramp.start) % ramp.increment:
            raise ValueError(
                f"rampup cannot go from start={ramp.start} to batch_size={self.batch_size} "
                f"in rises of increment={ramp.increment}: change one"
            )
        return self


def _split_at_commas(items: list[Any]) -> list[Any]:
    """Reads `q_proj,v_proj` as two names."""
    parts = (map(str.strip, item.split(",")) if isinstance(item, str) else [item] for item in items)
    return list(itertools.chain.from_iterable(parts))


class LoraConfig(Section):
    """Fine-tuning with low-rank adapters (LoRA)."""

    rank: Annotated[Count, OnResume.FIXED]
    """Rank of the LoRA adapters (PEFT's `r`). Setting it turns LoRA on."""
    alpha: Annotated[Positive | None, OnResume.FIXED] = None
    """The LoRA update is scaled by `alpha / rank` (PEFT's `lora_alpha`). Default: twice the rank."""
    targets: Annotated[
        tuple[LoraTarget, ...], BeforeValidator(_split_at_commas), OneOrMany, Field(min_length=1), OnResume.FIXED
    ] = ("qkv", "out", "up", "down")
    """What gets an adapter: PEFT's names, such as `q_proj,v_proj` or `all-linear`, or mxla's fused matrices."""
    unfrozen: Annotated[
        tuple[Literal["embedding", "norm", "bias"], ...], OneOrMany, OnResume.FIXED_AND_INHERITED_WITH_LORA
    ] = ()
    """Kinds of weights that are trained in full beside LoRA: `embedding` (with the LM head), `norm` and `bias`."""
    save_base: Annotated[bool, OnResume.FREE] = False
    """Write the frozen weights into each checkpoint, which then opens without the model that the run began from."""

    @property
    def scale(self) -> float:
        """The factor `alpha / rank`, by which the adapters' output is multiplied."""
        return self.alpha / self.rank if self.alpha else 2.0


class MuonConfig(Section):
    """The Muon optimizer, which `optimizer.name=muon` selects."""

    momentum: Annotated[Fraction, OnResume.INHERITED] = 0.95
    """Decay rate of Muon's momentum."""
    nesterov: Annotated[bool, OnResume.INHERITED] = True
    """Use Nesterov momentum in Muon."""
    iterations: Annotated[Count, OnResume.INHERITED] = Field(default=5, le=100)
    """Number of Newton-Schulz iterations with which Muon orthogonalises its update."""
    rms: Annotated[Positive, OnResume.INHERITED] = 0.2
    """Root mean square of Muon's orthogonalised update. 0.2 is about AdamW's, so AdamW's learning rates carry over."""
    scale: Annotated[Literal["spectral", "unit_rms_norm", "shape_scaling"], OnResume.INHERITED] = "spectral"
    """How a matrix's shape scales its update (`--muon-scale-mode`). Except with `spectral`, `rms` is a bare factor."""
    coefficients: Annotated[MuonCoefficients, OnResume.INHERITED] = "simple"
    """The polynomials of the Newton-Schulz iterations (`--muon-coefficient-type`)."""
    split: Annotated[Literal["all", "qkv", "none"], OnResume.INHERITED] = "all"
    """Which fused weights are orthogonalised part by part: attention's QKV and gated MLPs, only the former, or none."""
    dtype: Annotated[Literal["bfloat16", "float32"] | None, OnResume.INHERITED] = None
    """Type of the Newton-Schulz iterations. Default: bfloat16, unless `precision.compute` is float32."""
    exclude: Annotated[tuple[str, ...], OneOrMany, OnResume.INHERITED_AND_FIXED] = ()
    """Endings of the names of matrices that stay with AdamW, such as `moe.router` or `mamba.up.weight`."""


class OptimizerConfig(Section):
    """The optimizer, and the schedules of the learning rate and the weight decay."""

    name: Annotated[Literal["adamw", "muon"], OnResume.INHERITED_AND_FIXED] = "adamw"
    """The optimizer. `muon` updates the layers' weight matrices, and leaves the other weights to AdamW."""
    muon: MuonConfig = MuonConfig()
    lr: Annotated[NonNegative, OnResume.INHERITED] = 3e-4
    """Peak learning rate. With `--from`, the default is 2e-5, or 2e-4 with LoRA."""
    initial_lr: Annotated[NonNegative, OnResume.INHERITED] = 0.0
    """Learning rate at the first step of the warm-up (`--lr-warmup-init`)."""
    min_lr: Annotated[NonNegative | None, OnResume.INHERITED] = None
    """Learning rate at the end of the decay and after it. Default: a tenth of `lr`."""
    embedding_lr: Annotated[NonNegative | None, OnResume.INHERITED] = None
    """Peak learning rate of the token embedding and the LM head (`--decoupled-lr`). Default: `lr`."""
    embedding_min_lr: Annotated[NonNegative | None, OnResume.INHERITED] = None
    """Final learning rate of the token embedding and the LM head (`--decoupled-min-lr`). Default: `min_lr`."""
    start_step: Annotated[Span, OnResume.INHERITED] = 0
    """Step after which the learning rate and weight decay schedules begin. Their lengths count from this step."""
    warmup_steps: Annotated[Span, OnResume.INHERITED] = 0
    """Steps of linear warm-up. Like all schedule lengths, it may be fractional. `--from` defaults to 3% of the run."""
    decay_steps: Annotated[Annotated[Span, Field(gt=0)] | None, OnResume.INHERITED] = None
    """Step at which the learning rate decay ends, warm-up included (`--lr-decay-iters`). Default: the last step."""
    schedule: Annotated[Literal["cosine", "linear", "inverse_sqrt", "wsd", "constant"], OnResume.INHERITED] = "cosine"
    """Shape of the learning rate decay (`--lr-decay-style`). `wsd` is warmup-stable-decay."""
    wsd_steps: Annotated[Annotated[Span, Field(gt=0)] | None, OnResume.INHERITED] = None
    """Length in steps of the final decay of the `wsd` schedule. Default: a fifth of `decay_steps`."""
    wsd_shape: Annotated[Literal["linear", "cosine", "exponential", "minus_sqrt"], OnResume.INHERITED] = "linear"
    """Shape of the final decay of the `wsd` schedule (`--lr-wsd-decay-style`)."""
    beta1: Annotated[Fraction, OnResume.INHERITED] = 0.9
    """Decay rate of Adam's first moment."""
    beta2: Annotated[Fraction, OnResume.INHERITED] = 0.95
    """Decay rate of Adam's second moment."""
    epsilon: Annotated[Positive, OnResume.INHERITED] = 1e-8
    """Adam's epsilon, which is added to the square root of the second moment."""
    clip_norm: Annotated[Positive | None, OnResume.INHERITED] = 1.0
    """Global norm to which the gradient is clipped (`--clip-grad`). `null` turns clipping off."""
    qk_clip: Annotated[Positive | None, OnResume.INHERITED] = None
    """QK-clip: after a step, scale down each head whose largest attention logit is above this, such as 100."""
    qk_clip_alpha: Annotated[Annotated[Fraction, Field(gt=0)] | None, OnResume.INHERITED] = None
    """Megatron's QK-clip: clip the heads of a key together, with this share of the exponent for the queries."""
    average_decay: Annotated[Annotated[Fraction, Field(gt=0)] | None, OnResume.INHERITED] = None
    """Keep an exponential moving average of the weights with this decay, for `mxla average --running`."""
    weight_decay: Annotated[NonNegative, OnResume.INHERITED] = 0.1
    """Coefficient of the decoupled weight decay. With `--from`, the default is 0."""
    decayed: Annotated[tuple[Role, ...], OneOrMany, OnResume.INHERITED] = (
        "matrix",
        "embedding",
        "adapter",
        "convolution",
    )
    """Weight kinds that decay (`adapter`: LoRA; `convolution`: Mamba). Also valid: `norm`, `bias` (dt, A, D too)."""
    final_weight_decay: Annotated[NonNegative | None, OnResume.INHERITED] = None
    """Weight decay at the end of its schedule (`--end-weight-decay`). Default: the weight decay stays constant."""
    weight_decay_shape: Annotated[Literal["linear", "cosine"], OnResume.INHERITED] = "linear"
    """Shape of the schedule from `weight_decay` to `final_weight_decay` (`--weight-decay-incr-style`)."""
    weight_decay_steps: Annotated[Annotated[Span, Field(gt=0)] | None, OnResume.INHERITED] = None
    """Length in steps of the schedule from `weight_decay` to `final_weight_decay`. Default: the whole run."""

    @property
    def floor(self) -> float:
        """The learning rate at the end of the decay: `min_lr`, with its default filled in."""
        return self.lr / 10 if self.min_lr is None else self.min_lr

    @property
    def embedding_schedule(self) -> Self | None:
        """These settings with the rates of the embedding and the LM head, or None if they have no own rate."""
        if self.embedding_lr is None:
            return None
        floor = self.floor if self.embedding_min_lr is None else self.embedding_min_lr
        return self.model_copy(update={"lr": self.embedding_lr, "min_lr": floor})

    @model_validator(mode="after")
    def _fits_schedule(self) -> Self:
        """Checks that no learning rate rises as it decays, and that no setting is without effect."""
        if self.min_lr is not None and self.min_lr > self.lr:
            raise ValueError(f"min_lr={self.min_lr} exceeds lr={self.lr}: lower min_lr")
        embeddings = self.embedding_schedule
        if embeddings and embeddings.floor > embeddings.lr:
            raise ValueError(
                f"the embeddings' rate would rise from {embeddings.lr} to {embeddings.floor}: lower embedding_min_lr"
            )
        # `_only_with(condition, its text, *names)` refuses a change to the named settings unless the condition holds.
        self._only_with(embeddings is not None, "embedding_lr", "embedding_min_lr")
        self._only_with(self.name == "muon", "name=muon", "muon")
        self._only_with(self.qk_clip is not None, "qk_clip", "qk_clip_alpha")
        self._only_with(self.schedule == "wsd", "schedule=wsd", "wsd_steps", "wsd_shape")
        self._only_with(self.warmup_steps > 0, "warmup_steps", "initial_lr")
        has_decay_schedule = self.final_weight_decay is not None
        return self._only_with(has_decay_schedule, "final_weight_decay", "weight_decay_shape", "weight_decay_steps")
