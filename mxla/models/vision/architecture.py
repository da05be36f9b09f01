"""Vision-language models: a ViT and a projector, whose outputs take the places of a decoder's image tokens.

An image is cut into square tiles, and each tile is one sequence of the ViT. The ViT has a tensor parallelism of its
own, `parallel.vision_tensor`. The rest of the tensor- and context-parallel ranks divide a microbatch's tiles.

It corresponds to Megatron's `LLaVAModel`. Each block maps the *carry*, a dictionary of activations, to the next:
`encoded` is the ViT's residual stream, and `hidden` the decoder's. A block with `of_vision` is sharded by the ViT's
tensor parallelism, and `layout.of_vision` is the parallel layout as it sees it. `TILES` is the mesh axis of the
tensor-parallel ranks that the ViT's own tensor parallelism leaves over.

The input `images` is [batch, slots, height, width, 3]. A *slot* is room for one tile in a sample, and the input `tiles`
counts the slots that each sample uses. `vision.patches_per_side` is the number of patches along one side of a tile, and
`vision.tile_tokens` the number of decoder tokens that a tile becomes. `vision.length` is the ViT's sequence length: its
class and register tokens, and then the patches. `vision.form` is the kind of ViT: "clip", "siglip" or "radio".

Array names end in their dimensions: B batch (in the ViT, tiles), S sequence, D width, F the projector's hidden size,
and T all image tokens of the microbatch.

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels.
"""

import functools

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from mxla.config.blocks.embedding_and_heads import EmbeddingSpec
from mxla.config.blocks.encoder import PatchEmbeddingSpec, ProjectorSpec, encoder_spec
from mxla.config.families import VisionConfig
from mxla.config.model import ModelConfig
from mxla.kernels.activations import ACTIVATIONS
from mxla.layers.embedding import Embedding
from mxla.layers.encoder import EncoderLayer
from mxla.layers.linear import ColumnLinear, Linear, RowLinear, normal, repeated
from mxla.layers.norms import Norm
from mxla.layers.vocabulary import look_up
from mxla.models.decoder.architecture import decoder
from mxla.runtime.blocks import Architecture, Arrays, Block, BlockStack, Context, Output
from mxla.sharding.layout import CONTEXT, TILES, Layout
from mxla.sharding.tensor import sp_shard

_TILE_AXES = (CONTEXT, TILES)  # The devices among which the tiles are divided.


def vision_language(model: ModelConfig, layout: Layout) -> Architecture:
    """Returns the blocks of the ViT, then the projector, then the decoder."""
    vit = encoder_spec(model)
    assert vit is not None and model.vision is not None
    language = decoder(model, layout, embedding=functools.partial(MultimodalEmbedding, model.vision))
    # `part_of` in `config/families.py` tells a weight's part, as for `train.frozen`, by "vision." and "projector".
    vision = [
        [BlockStack("vision.embedding", functools.partial(PatchEmbedding, PatchEmbeddingSpec.of(model)))],
        [BlockStack("vision.layers.{}", functools.partial(VitLayer, vit), range(vit.num_layers))],
        [BlockStack("projector", functools.partial(Projector, ProjectorSpec.of(model)))],
    ]
    return language._replace(scan_groups=[*vision, *language.scan_groups])


def _local_tile_count(inputs: Arrays, layout: Layout) -> int:
    """Returns the number of tiles on each device, rounded up."""
    batch, slots = inputs["images"].shape[:2]
    return -(-batch * slots // layout.size(_TILE_AXES))


def all_tiles(x_BSD: Array, inputs: Arrays, layout: Layout) -> Array:
    """All-gathers the microbatch's tiles from each device's own, and drops those that only padded them."""
    batch, slots = inputs["images"].shape[:2]
    return layout.all_gather(x_BSD, _TILE_AXES, 0)[: batch * slots]


def resizing(old: int, new: int, *, cubic: bool) -> np.ndarray:
    """Returns the matrix [new, old] that resizes one axis, as torch's `interpolate` does without `align_corners`.

    That is how ViTs resize their position embeddings in training. Only here, N counts new positions, and T the four old
    ones that each is interpolated from.
    """
    centres_N1 = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps_NT = np.floor(centres_N1).astype(int) + np.arange(-1, 3)
    distance = np.abs(taps_NT - centres_N1)
    if cubic:  # Keys' kernel with a = -0.75.
        near = (1.25 * distance - 2.25) * distance * distance + 1
        far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
        weights_NT = np.where(distance <= 1, near, far)
    else:
        weights_NT = np.maximum(1 - distance, 0)
    return np.einsum("nt,nto->no", weights_NT, np.eye(old)[taps_NT.clip(0, old - 1)]).astype(np.float32)


class PatchEmbedding(Block):
    """Normalises the pixels of this device's tiles and embeds their patches, as the carry's `encoded` stream."""

    of_vision = True

    def __init__(self, spec: PatchEmbeddingSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec

        def table(rows: int) -> nnx.Param:
            return nnx.Param(normal(rngs, (rows, spec.width), spec.init_std), role="embedding")

        self.patches = Linear(spec.patch_dim, spec.width, std=spec.init_std, rngs=rngs, bias=spec.bias)
        # The class and register tokens, which come before the patches.
        self.leading = table(spec.vision.num_prefix_tokens) if spec.vision.num_prefix_tokens else None
        self.positions = table(spec.num_positions)
        self.norm = Norm(spec.width, spec.norm) if spec.norm else None

    def _position_embeddings(self) -> Array:
        """Returns a position embedding for each token of a tile, with the learned grid resized to the patch grid."""
        vision = self.spec.vision
        grid = self.spec.grid
        table_SD = self.positions[...]
        class_SD, grid_SD = jnp.split(table_SD, [len(table_SD) - grid**2])
        if grid != vision.patches_per_side:
            matrix = resizing(grid, vision.patches_per_side, cubic=vision.form != "radio")
            grid_SD = jnp.einsum("ar,bc,rcd->abd", matrix, matrix, grid_SD.reshape(grid, grid, -1), precision="highest")
        both_SD = jnp.concatenate([class_SD, grid_SD.reshape(-1, vision.width).astype(table_SD.dtype)])
        return jnp.pad(both_SD, [(vision.length - len(both_SD), 0), (0, 0)])  # Registers have no position.

    def _local_patches(self, inputs: Arrays, layout: Layout) -> Array:
        """Returns the normalised pixels [tiles, patches, 3 x patch x patch] of this device's tiles.

        A patch is flattened channel first, like the kernel of the `Conv2d` that imported weights come from.
        """
        vision = self.spec.vision
        side = vision.patches_per_side
        patch = vision.patch
        count = _local_tile_count(inputs, layout)
        tiles = inputs["images"].reshape(-1, *inputs["images"].shape[2:])[:, : side * patch, : side * patch]
        tiles = jnp.pad(tiles, [(0, count * layout.size(_TILE_AXES) - len(tiles)), (0, 0), (0, 0), (0, 0)])
        tiles = lax.dynamic_slice_in_dim(tiles, layout.index(*_TILE_AXES) * count, count)
        pixels = (tiles / 255 - jnp.array(vision.mean)) / jnp.array(vision.std)
        patches = pixels.astype(self.positions.dtype).reshape(count, side, patch, side, patch, 3)
        return patches.transpose(0, 1, 3, 5, 2, 4).reshape(count, side**2, -1)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Starts the carry: the patch embeddings are `encoded`, and `hidden` is zeros."""
        inputs = context.inputs
        layout = context.layout
        x_BSD = self.patches(self._local_patches(inputs, layout))
        if self.leading is not None:
            leading_BSD = repeated(self.leading[...], (len(x_BSD), *self.leading.shape))
            x_BSD = jnp.concatenate([leading_BSD, x_BSD], axis=1)
        x_BSD += repeated(self._position_embeddings(), x_BSD.shape)
        # The carry has the same shapes in every block, so the decoder's stream must exist already. `sp_shard` takes
        # this device's tokens under sequence and context parallelism.
        hidden_shape = (*sp_shard(inputs["tokens"], layout).shape, self.spec.decoder_width)
        hidden_BSD = jnp.zeros(hidden_shape, self.positions.dtype)
        if self.norm is not None:
            x_BSD = self.norm(x_BSD)
        return Output({"hidden": hidden_BSD, "encoded": x_BSD})


class VitLayer(EncoderLayer):
    """An encoder layer for which each tile is a sequence."""

    of_vision = True

    def view(self, inputs: Arrays, layout: Layout) -> tuple[Arrays, Layout]:
        """Returns the inputs and the layout as the ViT's blocks see them. The inputs only give a shape."""
        zeros_BS = jnp.zeros((_local_tile_count(inputs, layout), self.spec.seq_len), jnp.int32)
        return {"tokens": zeros_BS, "positions": zeros_BS}, layout.of_vision

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Runs the layer on this device's tiles, which are the carry's `encoded`."""
        if self.frozen:  # Nothing before a frozen layer is trained, so it needs no backward pass.
            carry = lax.stop_gradient(carry)
        return super().__call__(carry, context)


def _image_places(vision: VisionConfig, inputs: Arrays) -> tuple[Array, Array]:
    """Returns whether each token is an image token, and its index among the image tokens of its sample.

    A placeholder beyond those that the sample's tiles fill counts as text.
    """
    is_placeholder_BS = jnp.equal(inputs["tokens"], vision.image_token or 0)
    number_BS = is_placeholder_BS.cumsum(axis=1) - 1
    return is_placeholder_BS & (number_BS < inputs["tiles"][:, None] * vision.tile_tokens), number_BS


class Projector(Block):
    """Maps the ViT's outputs to the decoder's width, and writes them to `hidden` at their image tokens' places.

    All other places of `hidden` are zero.
    """

    of_vision = True

    def __init__(self, spec: ProjectorSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        bias = spec.vision.projector_bias
        self.up = ColumnLinear(spec.input_dim, (spec.width,), split=0, bias=bias, std=spec.init_std, rngs=rngs)
        self.down = RowLinear(spec.width, spec.width, bias=bias, std=spec.init_std, rngs=rngs)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Projects this device's tiles, all-gathers them, and fills `hidden` for this device's part of the sequence."""
        vision = self.spec.vision
        inputs = context.inputs
        layout = context.layout
        x_BSD = carry["encoded"][:, vision.dropped :]  # By default this drops the class and register tokens.
        if vision.pixel_shuffle:  # Each 2 x 2 square of patches becomes one token.
            squares_per_side = vision.patches_per_side // 2
            squares = x_BSD.reshape(len(x_BSD), squares_per_side, 2, squares_per_side, -1)
            squares = squares.swapaxes(2, 3)
            x_BSD = squares.reshape(len(x_BSD), vision.tile_tokens, -1)
        y_BSF = ACTIVATIONS["gelu"](self.up(x_BSD, layout.of_vision).astype(jnp.float32)).astype(x_BSD.dtype)
        features_TD = all_tiles(self.down(y_BSF, layout.of_vision), inputs, layout).reshape(-1, self.spec.width)
        batch, slots = inputs["images"].shape[:2]
        is_image_BS, number_BS = (sp_shard(whole_BS, layout) for whole_BS in _image_places(vision, inputs))
        # Each sample owns the features of all its slots, used or not. What is looked up for text tokens is discarded.
        placed_BSD = look_up(features_TD, number_BS + jnp.arange(batch)[:, None] * slots * vision.tile_tokens)
        return Output(carry | {"hidden": jnp.where(is_image_BS[..., None], placed_BSD, 0)})


class MultimodalEmbedding(Embedding):
    """Embeds the text tokens, and keeps the projector's outputs at the image tokens."""

    def __init__(self, vision: VisionConfig, spec: EmbeddingSpec, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(spec, layout, rngs)
        self.vision = vision

    def token_vectors(self, carry: Arrays, context: Context) -> Array:
        """Returns each token's input vector: the projector's output in `hidden`, or else the token's embedding."""
        is_image_BS, _ = _image_places(self.vision, context.inputs)
        is_image_BS = sp_shard(is_image_BS, context.layout)
        return jnp.where(is_image_BS[..., None], carry["hidden"], super().token_vectors(carry, context))
