"""The spec of a block that a user has registered with `mxla.register_block`."""

from dataclasses import dataclass
from typing import Self

from mxla.config.blocks.spec import Params, ResidualSpec, residual_fields
from mxla.config.model import ModelConfig


@dataclass(frozen=True, kw_only=True)
class CustomSpec(ResidualSpec):
    """A user's Flax module, inside the usual norm and residual sum.

    Only the built module knows its weights. The spec therefore counts none of them, the planner refuses it, and the
    trainer adds the FLOPs of its matrices once it is built.
    """

    name = "custom"
    supports_context_parallel = True  # The module is given whole sequences.

    registered_name: str
    model: ModelConfig  # The module may ask for the whole `model` section.

    @classmethod
    def of(cls, model: ModelConfig, registered_name: str) -> Self:
        return cls(**residual_fields(model), registered_name=registered_name, model=model)

    @property
    def label(self) -> str:
        return self.registered_name

    def branch_params(self) -> Params:
        return {}
