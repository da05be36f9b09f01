"""The types of the numbers, and what is kept on the host."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from mxla.config.section import Count, Natural, OneOrMany, Positive, Section


class Fp8Config(Section):
    recipe: Literal["current", "delayed", "blockwise"] = "current"
    """A scale for each tensor, from itself or from earlier steps, or for each block of 128."""
    backward: Literal["e5m2", "e4m3"] | None = None
    """Type of the gradients; all else is e4m3. Default: `e5m2`, or blockwise `e4m3`."""
    history: Count = Field(default=1024, le=2**24)
    """`delayed`: a scale fits the largest value of so many steps."""
    margin: Natural = Field(default=0, le=8)
    """`delayed`: powers of two that are left free above that value."""
    first_layers: Natural = 0
    """First layers that stay in bfloat16."""
    last_layers: Natural = 0
    """Last layers that do, and with them those of multi-token prediction."""
    gather: bool = False
    """Weights are gathered and held in FP8. Not with `blockwise`."""

    @field_validator("recipe", mode="before")
    @classmethod
    def _explains_mxfp8(cls, recipe: object) -> object:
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
    initial: Positive = Field(default=2.0**16, le=2.0**64)
    """`float16`: the loss is multiplied by this, so that small gradients do not vanish."""
    dynamic: bool = True
    """Halve the scale when gradients overflow, and double it when they have long not done so."""
    window: Count = Field(default=1000, le=2**24)
    """Steps without an overflow before it doubles."""
    hysteresis: Count = Field(default=2, le=2**24)
    """Overflows since it last doubled before it halves."""
    min: Positive = 1.0
    """Its least value."""

    @model_validator(mode="after")
    def _can_move(self) -> Self:
        if self.dynamic and self.min > self.initial:
            raise ValueError(f"min={self.min} exceeds initial={self.initial}: lower min")
        return self._only_with(self.dynamic, "dynamic=true", "window", "hysteresis", "min")


class PrecisionConfig(Section):
    compute: Literal["float32", "bfloat16", "float16", "fp8"] | None = None
    """`float32`, `bfloat16`, `float16` or `fp8`. Default: `bfloat16`; `float16` on a V100 or T4; `float32` on a CPU."""
    reduce: Literal["float32", "bfloat16"] | None = "float32"
    """Type in which gradients are summed between devices. `null` is that of the activations."""
    moments: Literal["float32", "bfloat16"] = "float32"
    """Type of the optimizer's moments."""
    master: Literal["float32", "remainder"] = "float32"
    """`remainder` keeps each master weight as the bfloat16 that matmuls use, and the 16 bits that complete it."""
    fp8: Fp8Config = Fp8Config()
    loss_scale: LossScaleConfig = LossScaleConfig()

    def compute_type(self, default: str) -> str:
        """That of the activations, on a device with this default."""
        return "bfloat16" if self.compute == "fp8" else self.compute or default

    @model_validator(mode="after")
    def _fits_compute(self) -> Self:
        self._only_with(self.compute not in ("float32", "float16"), "compute=bfloat16 or fp8", "master")
        for section, compute in ((self.fp8, "fp8"), (self.loss_scale, "float16")):
            section._only_with(self.compute == compute, f"precision.compute={compute}", *type(section).model_fields)
        return self


class OffloadConfig(Section):
    optimizer: bool = False
    """Keep the moments, and any remainders of the weights, in the host's memory. They come a layer at a time."""
    activations: Annotated[tuple[Literal["inputs", "projections", "mixers"], ...], OneOrMany] = ()
    """What waits there: a layer's `inputs`, its `projections` (of matmuls) and `mixers` (of attention or the scan)."""
