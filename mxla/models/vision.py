"""Vision-language models: a ViT and a projector, whose outputs take the places of a decoder's image tokens.

The devices that are not within the ViT's tensor parallelism deal out a microbatch's tiles among them.
"""

import functools

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from mxla.config.families import VisionConfig
from mxla.config.model import ModelConfig
from mxla.layers.embedding import Embedding
from mxla.layers.encoder import EncoderLayer
from mxla.layers.linear import ColumnLinear, Linear, RowLinear, normal
from mxla.layers.mlp import ACTIVATIONS
from mxla.layers.norms import Norm
from mxla.layers.vocabulary import look_up
from mxla.models.decoder import decoder
from mxla.runtime.blocks import Architecture, Arrays, Block, BlockStack, Context, Output
from mxla.sharding.layout import CONTEXT, TILES, Layout
from mxla.sharding.tensor import sp_shard

_SHARING = (CONTEXT, TILES)


def vision_language(config: ModelConfig, layout: Layout) -> Architecture:
    blocks = decoder(config, layout, embedding=functools.partial(MixedEmbedding, config, layout))
    before = [
        BlockStack("vision.embedding", functools.partial(Patches, config)),
        BlockStack("vision.layers.{}", functools.partial(TileLayer, config), range(config.of_encoder.layers)),
        BlockStack("projector", functools.partial(Projector, config)),
    ]
    return blocks._replace(scan_groups=[*([block] for block in before), *blocks.scan_groups])


def _sizes(config: ModelConfig) -> VisionConfig:
    assert config.vision is not None
    return config.vision


def _own_count(inputs: Arrays, layout: Layout) -> int:
    batch, slots = inputs["images"].shape[:2]
    return -(-batch * slots // layout.size(_SHARING))


def all_tiles(x_BSD: Array, inputs: Arrays, layout: Layout) -> Array:
    """The microbatch's, from each device's own."""
    batch, slots = inputs["images"].shape[:2]
    return layout.all_gather(x_BSD, _SHARING, 0)[: batch * slots]


def resizing(old: int, new: int, *, cubic: bool) -> np.ndarray:
    """The matrix [new, old] of torch's `interpolate` between the centres of cells, with which ViTs are trained."""
    centres_N1 = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps_NT = np.floor(centres_N1).astype(int) + np.arange(-1, 3)
    x = np.abs(taps_NT - centres_N1)
    keys = np.where(x <= 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (((x - 5) * x + 8) * x - 4))
    weights_NT = keys if cubic else np.maximum(1 - x, 0)
    return np.einsum("nt,nto->no", weights_NT, np.eye(old)[taps_NT.clip(0, old - 1)]).astype(np.float32)


class Patches(Block):
    of_vision = True

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config, sizes = config, _sizes(config)

        def table(rows: int) -> nnx.Param:
            return nnx.Param(normal(rngs, (rows, sizes.width), config.init_std), role="embedding")

        biased = sizes.form == "siglip"
        self.patches = Linear(3 * sizes.patch**2, sizes.width, std=config.init_std, rngs=rngs, bias=biased)
        self.leading = table(sizes.leading) if sizes.leading else None
        self.positions = table((sizes.form == "clip") + (sizes.grid or sizes.side) ** 2)
        self.norm = Norm(sizes.width, config.of_encoder) if sizes.form == "clip" else None

    def _positions(self) -> Array:
        sizes, table_SD = _sizes(self.config), self.positions[...]
        grid = sizes.grid or sizes.side
        first_SD, grid_SD = jnp.split(table_SD, [len(table_SD) - grid**2])
        if grid != sizes.side:
            matrix = resizing(grid, sizes.side, cubic=sizes.form != "radio")
            grid_SD = jnp.einsum("ar,bc,rcd->abd", matrix, matrix, grid_SD.reshape(grid, grid, -1), precision="highest")
        both_SD = jnp.concatenate([first_SD, grid_SD.reshape(-1, sizes.width).astype(table_SD.dtype)])
        return jnp.pad(both_SD, [(sizes.length - len(both_SD), 0), (0, 0)])

    def __call__(self, carry: Arrays, context: Context) -> Output:
        sizes, inputs, layout, dtype = _sizes(self.config), context.inputs, context.layout, self.positions.dtype
        count, side, patch = _own_count(inputs, layout), sizes.side, sizes.patch
        tiles = inputs["images"].reshape(-1, *inputs["images"].shape[2:])[:, : side * patch, : side * patch]
        tiles = jnp.pad(tiles, [(0, count * layout.size(_SHARING) - len(tiles))] + [(0, 0)] * 3)
        tiles = lax.dynamic_slice_in_dim(tiles, layout.index(*_SHARING) * count, count)
        pixels = (tiles / 255 - jnp.array(sizes.mean)) / jnp.array(sizes.std)
        patches = pixels.astype(dtype).reshape(count, side, patch, side, patch, 3).transpose(0, 1, 3, 5, 2, 4)
        x_BSD = self.patches(patches.reshape(count, side**2, -1))
        if self.leading is not None:
            x_BSD = jnp.concatenate([jnp.broadcast_to(self.leading[...], (count, *self.leading.shape)), x_BSD], axis=1)
        x_BSD += self._positions()
        hidden_BSD = jnp.zeros((*sp_shard(inputs["tokens"], layout).shape, self.config.width), dtype)
        return Output({"hidden": hidden_BSD, "encoded": x_BSD if self.norm is None else self.norm(x_BSD)})


class TileLayer(EncoderLayer):
    of_vision = True

    @staticmethod
    def view(config: ModelConfig, inputs: Arrays, layout: Layout) -> tuple[Arrays, Layout]:
        zeros_BS = jnp.zeros((_own_count(inputs, layout), _sizes(config).length), jnp.int32)
        return {"tokens": zeros_BS, "positions": zeros_BS}, layout.of_vision

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Nothing before a frozen layer is trained, so it needs no backward pass."""
        return super().__call__(lax.stop_gradient(carry) if self.frozen else carry, context)


def _image_places(config: ModelConfig, inputs: Arrays) -> tuple[Array, Array]:
    """Whether a token stands for an output of the projector, and for which of its row's."""
    marked_BS, sizes = jnp.equal(inputs["tokens"], _sizes(config).image_token or 0), _sizes(config)
    number_BS = marked_BS.cumsum(axis=1) - 1
    return marked_BS & (number_BS < inputs["tiles"][:, None] * sizes.tile_tokens), number_BS


class Projector(Block):
    """Leaves each of its outputs in the residual stream, at its token's place, and zeros elsewhere."""

    of_vision = True

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config, sizes = config, _sizes(config)
        bias, std = sizes.projector_bias, config.init_std
        self.up = ColumnLinear(sizes.joined * sizes.width, (config.width,), split=0, bias=bias, std=std, rngs=rngs)
        self.down = RowLinear(config.width, config.width, bias=bias, std=std, rngs=rngs)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        sizes, inputs, layout = _sizes(self.config), context.inputs, context.layout
        x_BSD = carry["encoded"][:, sizes.dropped :]
        if sizes.pixel_shuffle:
            squares = x_BSD.reshape(len(x_BSD), sizes.side // 2, 2, sizes.side // 2, -1).swapaxes(2, 3)
            x_BSD = squares.reshape(len(x_BSD), sizes.tile_tokens, -1)
        y_BSF = ACTIVATIONS["gelu"](self.up(x_BSD, layout.of_vision).astype(jnp.float32)).astype(x_BSD.dtype)
        all_TD = all_tiles(self.down(y_BSF, layout.of_vision), inputs, layout).reshape(-1, self.config.width)
        batch, slots = inputs["images"].shape[:2]
        pictured_BS, number_BS = (sp_shard(x, layout) for x in _image_places(self.config, inputs))
        placed_BSD = look_up(all_TD, number_BS + jnp.arange(batch)[:, None] * slots * sizes.tile_tokens)
        return Output(carry | {"hidden": jnp.where(pictured_BS[..., None], placed_BSD, 0)})


class MixedEmbedding(Embedding):
    def vectors(self, carry: Arrays, context: Context) -> Array:
        pictured_BS = sp_shard(_image_places(self.config, context.inputs)[0], context.layout)
        return jnp.where(pictured_BS[..., None], carry["hidden"], super().vectors(carry, context))
