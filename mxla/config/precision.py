"""The `precision` and `offload` sections: data types, FP8, loss scaling, and what is kept in host memory.

Each setting's `OnResume` marker says what a resumed run does with it. A `FREE` one may change. An `INHERITED` one may
too, but keeps the checkpoint's value if it is left out. In the validators, `_only_with(condition, needs, *names)`
refuses the named settings if they differ from their defaults while `condition` is false.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from mxla.config.on_resume import OnResume
from mxla.config.section import Count, Natural, OneOrMany, Positive, Section


class Fp8Config(Section):
    """FP8 training, which `precision.compute=fp8` turns on."""

    recipe: Annotated[Literal["current", "delayed", "blockwise"], OnResume.FREE] = "current"
    """FP8 scaling recipe: a scale for each tensor, from its current or past values, or for each block of 128."""
    backward: Annotated[Literal["e5m2", "e4m3"] | None, OnResume.FREE] = None
    """FP8 format of the gradients; all other tensors use e4m3. Default: `e5m2`, or `e4m3` with `blockwise`."""
    history: Annotated[Count, OnResume.FREE] = Field(default=1024, le=2**24)
    """Steps over which delayed scaling takes a tensor's largest magnitude (`--fp8-amax-history-len`)."""
    margin: Annotated[Natural, OnResume.FREE] = Field(default=0, le=8)
    """Headroom that delayed scaling leaves above a tensor's largest magnitude, in powers of two (`--fp8-margin`)."""
    first_layers: Annotated[Natural, OnResume.FREE] = 0
    """Number of layers at the start of the model that stay in bfloat16 during FP8 training."""
    last_layers: Annotated[Natural, OnResume.FREE] = 0
    """Number of final layers that stay in bfloat16 during FP8 training. With any, so do the MTP layers."""
    gather: Annotated[bool, OnResume.FREE] = False
    """All-gather and hold the weights in FP8 (`--fp8-param-gather`). The `blockwise` recipe does not support it."""

    @field_validator("recipe", mode="before")
    @classmethod
    def _explains_mxfp8(cls, recipe: object) -> object:
        """Says why Megatron's `mxfp8` recipe is missing, which the list of valid choices would not."""
        if recipe == "mxfp8":
            raise ValueError(
                "mxfp8 needs Blackwell's tensor cores, which Hopper lacks and for which mxla has no kernel: "
                "use blockwise"
            )
        return recipe

    @model_validator(mode="after")
    def _fits_recipe(self) -> Self:
        if self.gather and self.recipe == "blockwise":
            raise ValueError("gather sends one scale for each weight: use recipe=current or delayed, or gather=false")
        return self._only_with(self.recipe == "delayed", "recipe=delayed", "history", "margin")


class LossScaleConfig(Section):
    """Loss scaling for `precision.compute=float16`."""

    initial: Annotated[Positive, OnResume.FREE] = Field(default=2.0**16, le=2.0**64)
    """Initial loss scale for `float16`. It multiplies the loss, so that small gradients do not underflow."""
    dynamic: Annotated[bool, OnResume.FREE] = True
    """Use dynamic loss scaling: halve the scale when gradients overflow, and double it after `window` good steps."""
    window: Annotated[Count, OnResume.FREE] = Field(default=1000, le=2**24)
    """Number of steps without an overflow after which the loss scale doubles (`--loss-scale-window`)."""
    hysteresis: Annotated[Count, OnResume.FREE] = Field(default=2, le=2**24)
    """Number of overflows, counted since the loss scale last doubled, from which on an overflow halves it."""
    min: Annotated[Positive, OnResume.FREE] = 1.0
    """Minimum of the dynamic loss scale (`--min-loss-scale`)."""

    @model_validator(mode="after")
    def _fits_dynamic_scaling(self) -> Self:
        if self.dynamic and self.min > self.initial:
            raise ValueError(f"min={self.min} exceeds initial={self.initial}: lower min")
        return self._only_with(self.dynamic, "dynamic=true", "window", "hysteresis", "min")


class PrecisionConfig(Section):
    """Data types of the computation, the gradient reduction and the optimizer state."""

    compute: Annotated[Literal["float32", "bfloat16", "float16", "fp8"] | None, OnResume.FREE] = None
    """Compute type: `float32`, `bfloat16`, `float16` or `fp8`. Default: bfloat16 (V100, T4: float16; CPU: float32)."""
    reduce: Annotated[Literal["float32", "bfloat16"] | None, OnResume.INHERITED] = "float32"
    """Data type in which gradients are reduced across devices. `null` uses the type of the activations."""
    moments: Annotated[Literal["float32", "bfloat16"], OnResume.FREE] = "float32"
    """Data type of the optimizer's moments (`--exp-avg-dtype` and `--exp-avg-sq-dtype`)."""
    master: Annotated[Literal["float32", "remainder"], OnResume.FREE] = "float32"
    """Storage of the master weights. `remainder` keeps the bfloat16 that matmuls use plus the remaining 16 bits."""
    fp8: Fp8Config = Fp8Config()
    loss_scale: LossScaleConfig = LossScaleConfig()

    def compute_type(self, default: str) -> str:
        """Returns the data type of the activations, on a device whose default type is `default`."""
        if self.compute == "fp8":
            return "bfloat16"
        return self.compute or default

    @model_validator(mode="after")
    def _fits_compute(self) -> Self:
        """Refuses settings that belong to another compute type."""
        self._only_with(self.compute not in ("float32", "float16"), "compute=bfloat16 or fp8", "master")
        self.fp8._only_with(self.compute == "fp8", "precision.compute=fp8", *Fp8Config.model_fields)
        self.loss_scale._only_with(
            self.compute == "float16", "precision.compute=float16", *LossScaleConfig.model_fields
        )
        return self


class OffloadConfig(Section):
    """Offloading of optimizer state and activations to host memory."""

    optimizer: bool = False
    """Keep the optimizer's moments and master weight remainders in host memory, and fetch them layer by layer."""
    activations: Annotated[tuple[Literal["inputs", "projections", "mixers"], ...], OneOrMany] = ()
    """Activations to offload to the host: layer `inputs`, outputs of `projections` and `mixers` (attention, scan)."""
