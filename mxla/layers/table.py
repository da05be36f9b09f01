"""The table from each type of spec to the block that is built from it."""

from mxla.config.blocks.attention import AttentionSpec, MlaSpec
from mxla.config.blocks.custom import CustomSpec
from mxla.config.blocks.mamba import MambaSpec
from mxla.config.blocks.mlp import MlpSpec, MoeSpec
from mxla.config.blocks.spec import ResidualSpec
from mxla.layers.attention import Attention
from mxla.layers.custom import CustomBlock
from mxla.layers.mamba import Mamba
from mxla.layers.mla import LatentAttention
from mxla.layers.mlp import Mlp
from mxla.layers.moe import Moe
from mxla.layers.residual import Residual

# Cross-attention is not here: each family that has it brings its own subclass, which makes the mask.
BLOCKS: dict[type[ResidualSpec], type[Residual]] = {
    AttentionSpec: Attention,
    MlaSpec: LatentAttention,
    MlpSpec: Mlp,
    MambaSpec: Mamba,
    MoeSpec: Moe,
    CustomSpec: CustomBlock,
}
