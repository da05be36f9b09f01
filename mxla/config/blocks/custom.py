"""The spec of a block that a user has registered with `mxla.register_block`.

A block is one entry of `model.pattern`, like attention or an MLP. Its spec is a frozen record of what it is built from,
which can be read without Flax. `layers/custom.py` builds and runs the block.
"""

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

    registered_name: str  # The name that the user gave it, and that `model.pattern` uses.
    model: ModelConfig  # The module may ask for the whole `model` section.

    @classmethod
    def of(cls, model: ModelConfig, registered_name: str) -> Self:
        """Returns the spec of the block of this name, with the model's hidden size, norm and dropout."""
        return cls(**residual_fields(model), registered_name=registered_name, model=model)

    @property
    def label(self) -> str:
        """The last part of the block's name in a checkpoint, as in `layers.3.<label>`."""
        return self.registered_name

    def branch_params(self) -> Params:
        """Returns the shapes of the weights besides the norm's: none, since only the built module knows them."""
        return {}
