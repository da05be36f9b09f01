"""Rotary positions and latent attention."""

from typing import Literal, Self

from pydantic import Field, model_validator

from mxla.config.section import Count, NonNegative, Positive, Section


class RotaryConfig(Section):
    base: Positive = 10_000.0
    """Base of the frequencies (theta)."""
    fraction: Positive = Field(default=1.0, le=1)
    """Share of each head's channels that turn."""
    interleaved: bool = False
    """Pair neighbouring channels, not the two halves."""
    scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    """How frequencies are stretched for a longer context."""
    factor: Positive = 1.0
    """How far they are stretched."""
    original_positions: Count = 8192
    """Context length before stretching (`llama3`, `yarn`)."""
    low_frequency_factor: Positive = 1.0
    """`llama3`: pairs with fewer turns than this over the original context are stretched fully."""
    high_frequency_factor: Positive = 4.0
    """`llama3`: pairs with more turns than this are not stretched."""
    beta_fast: Positive = 32.0
    """`yarn`: pairs with more turns than this are not stretched."""
    beta_slow: Positive = 1.0
    """`yarn`: pairs with fewer turns than this are stretched fully."""
    mscale: NonNegative = 1.0
    """`yarn`: weight of log(factor) in the gain of rotated channels."""
    mscale_all_dim: NonNegative = 0.0
    """`yarn`: the same for the divisor of that gain."""

    @model_validator(mode="after")
    def _fits_scaling(self) -> Self:
        self._only_with(self.scaling != "none", "a scaling", "factor")
        self._only_with(self.scaling in ("llama3", "yarn"), "scaling=llama3 or yarn", "original_positions")
        self._only_with(self.scaling == "llama3", "scaling=llama3", "low_frequency_factor", "high_frequency_factor")
        if self.low_frequency_factor >= self.high_frequency_factor:
            raise ValueError("low_frequency_factor must be below high_frequency_factor")
        return self._only_with(
            self.scaling == "yarn", "scaling=yarn", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"
        )


class LatentConfig(Section):
    kv_rank: Count
    """Size of the latent of keys and values. Setting it turns latent attention (MLA) on."""
    q_rank: Count | None = None
    """Size of the queries' latent. Default: they come straight from the residual stream."""
    rotary_size: Count = 64
    """Channels that turn, which a query or key has besides `head_size`. All heads share a key's."""
    value_size: Count | None = None
    """Channels of a value. Default: `head_size`."""
    norm_epsilon: Positive | None = None
    """Of the latents' norms, which `qk_norm` turns on. Default: the model's."""
