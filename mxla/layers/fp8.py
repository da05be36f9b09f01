"""Switches a model to FP8 training, where Megatron would wrap its layers in Transformer Engine's `fp8_autocast`.

It rewrites the model's `Architecture`, the list of its blocks, before they are built. A `BlockStack` is one block, such
as the MLP, with its builder and the `indices` of the layers that repeat it. A *scan group* is a list of stacks that
compile as one loop over their repeats. The new builders give each projection and each set of experts an `Fp8Scaling`,
which makes its matmuls run in FP8 under the scaling `recipe`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from flax import nnx

from mxla.config.precision import Fp8Config
from mxla.kernels.fp8.recipe import Recipe
from mxla.layers.linear import Fp8Scaling, Linear, Projection
from mxla.layers.routed_experts import RoutedExperts
from mxla.runtime.blocks import Architecture, BlockStack

type Builder = Callable[[nnx.Rngs], nnx.Module]


def in_fp8(architecture: Architecture, config: Fp8Config, recipe: Recipe, layers: int) -> Architecture:
    """Returns the architecture with FP8 matmuls in its layers, except `config.first_layers` and `last_layers` of them.

    `layers` is the model's depth, without an encoder. All layers of a text encoder get FP8, and so does multi-token
    prediction unless `last_layers` is set. Embeddings, heads, routers, gates and a ViT stay as they are. A scan group
    is cut where FP8 begins or ends, since a loop's repeats must be alike.
    """
    fp8_layers = range(config.first_layers, layers - config.last_layers)

    @functools.cache  # Blocks with the same builder must keep the same builder, or they would be traced apart.
    def fp8_builder(build: Builder) -> Builder:
        return functools.partial(_build_in_fp8, build, recipe, config.gather)

    def convert(stack: BlockStack, uses_fp8: bool) -> BlockStack:
        return stack._replace(build=fp8_builder(stack.build)) if uses_fp8 else stack

    def is_fp8(stack: BlockStack, repeat: int) -> bool:
        """Whether this repeat of the stack gets FP8. The names are those given in `models/decoder/architecture.py`."""
        if stack.name.startswith("layers."):
            return stack.indices[repeat] in fp8_layers
        return stack.name.startswith("encoder.layers.")

    def cut(group: Sequence[BlockStack]) -> Iterator[list[BlockStack]]:
        """Splits a scan group into consecutive groups, within each of which a stack is in FP8 always or never."""

        def flags_at(repeat: int) -> list[bool]:
            return [is_fp8(stack, repeat) for stack in group]

        for flags, run in itertools.groupby(range(len(group[0].indices)), flags_at):
            repeats = list(run)
            stacks = [stack._replace(indices=stack.indices[repeats[0] : repeats[-1] + 1]) for stack in group]
            yield [convert(stack, uses_fp8) for stack, uses_fp8 in zip(stacks, flags, strict=True)]

    mtp_uses_fp8 = not config.last_layers  # The layers of multi-token prediction follow the last layer.
    return architecture._replace(
        scan_groups=[part for group in architecture.scan_groups for part in cut(group)],
        in_training=[[convert(stack, mtp_uses_fp8) for stack in group] for group in architecture.in_training],
    )


def _build_in_fp8(build: Builder, recipe: Recipe, gather: bool, rngs: nnx.Rngs) -> nnx.Module:
    """Builds a block and switches its matmuls to FP8. With `gather`, their weights are also all-gathered in FP8."""
    block = build(rngs)
    for _, node in list(nnx.iter_graph(block)):
        if isinstance(node, RoutedExperts):
            weights = [node.up, node.down]
        # A `Projection` is a tensor-parallel linear layer. A `Linear` with one output is the shared expert's gate.
        elif isinstance(node, Projection) or (isinstance(node, Linear) and node.weight.shape[1] > 1):
            weights = [node.weight]
        else:
            continue
        # Each of these classes multiplies in FP8 if `scaling` is set. `nnx.data` lets the attribute hold arrays.
        node.scaling = nnx.data(Fp8Scaling(recipe, weights=len(weights)))
        for weight in weights:
            weight.set_metadata(fp8_gather=gather)
    return block
