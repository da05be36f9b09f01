"""FP8, as a change to any architecture: the layers' projections and experts get a `Fp8Scaling`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from flax import nnx

from mxla.config.precision import Fp8Config
from mxla.kernels.fp8.scaling import Recipe
from mxla.layers.linear import Fp8Scaling, Linear, Projection
from mxla.layers.routed_experts import RoutedExperts
from mxla.runtime.blocks import Architecture, BlockStack


def in_fp8(architecture: Architecture, config: Fp8Config, recipe: Recipe, layers: int) -> Architecture:
    """Embeddings, heads, routers, gates and a ViT stay as they are. A stretch is cut where its layers differ."""

    def build(original: Callable[[nnx.Rngs], nnx.Module], rngs: nnx.Rngs) -> nnx.Module:
        block = original(rngs)
        for _, node in list(nnx.iter_graph(block)):
            if isinstance(node, RoutedExperts):
                weights = [node.up, node.down]
            elif isinstance(node, Projection) or (isinstance(node, Linear) and node.weight.shape[1] > 1):
                weights = [node.weight]
            else:
                continue
            node.scaling = nnx.data(Fp8Scaling(recipe, len(weights)))
            for weight in weights:
                weight.set_metadata(packed=config.gather)
        return block

    builder = functools.cache(lambda original: functools.partial(build, original))  # Blocks of one kind stay so.

    def changed(block: BlockStack, wanted: bool) -> BlockStack:
        return block._replace(build=builder(block.build)) if wanted else block

    def cut(stretch: Sequence[BlockStack]) -> Iterator[list[BlockStack]]:
        def wanted(repeat: int) -> list[bool]:
            chosen = range(config.first_layers, layers - config.last_layers)
            return [
                x.indices[repeat] in chosen if x.name.startswith("layers.") else x.name.startswith("encoder.layers.")
                for x in stretch
            ]

        for flags, group in itertools.groupby(range(len(stretch[0].indices)), wanted):
            repeats = list(group)
            own = (x._replace(indices=x.indices[repeats[0] : repeats[-1] + 1]) for x in stretch)
            yield list(map(changed, own, flags))

    return architecture._replace(
        scan_groups=[part for stretch in architecture.scan_groups for part in cut(stretch)],
        in_training=[[changed(x, not config.last_layers) for x in stretch] for stretch in architecture.in_training],
    )
