"""The one decoder behind every family."""

import functools
from collections.abc import Callable, Iterator, Sequence

from flax import nnx

from mxla.config.model import ModelConfig
from mxla.layers.attention import Attention
from mxla.layers.custom import CustomBlock, maker_of
from mxla.layers.embedding import EMBEDDING, Embedding, head_table, shares_tables, vocabulary
from mxla.layers.encoder import EncoderEnd
from mxla.layers.lm_head import LmHead
from mxla.layers.mamba import Mamba
from mxla.layers.mla import LatentAttention
from mxla.layers.mlp import Mlp
from mxla.layers.moe import Moe
from mxla.layers.mtp import MtpHead, MtpInput
from mxla.runtime.blocks import Architecture, BlockStack
from mxla.runtime.periods import periods
from mxla.sharding.layout import Layout
from mxla.sharding.sizes import check_model

type Builder = Callable[[nnx.Rngs], nnx.Module]


def decoder(config: ModelConfig, layout: Layout, **own: Builder) -> Architecture:
    """A family may bring its own `embedding`, `attention` and `head`, and gives `cross` if it has cross-attention.

    A stretch begins at the first layer with that.
    """
    check_model(config, layout)
    classes = {"mamba": Mamba, "attention": LatentAttention if config.latent else Attention, "mlp": Mlp, "moe": Moe}
    builders: dict[str, Builder] = {name: functools.partial(kind, config) for name, kind in classes.items()}
    builders |= {"embedding": functools.partial(Embedding, config, layout)}
    builders |= {"head": functools.partial(LmHead, config, layout)} | own
    kinds, crossed = config.block_names, config.crossed_layers
    for name in {name for names in kinds for name in names} - classes.keys():
        builders[name] = functools.partial(CustomBlock, config, name, maker_of(name, config))
    for index in crossed:
        kinds[index].insert(1, "cross")

    def layer(prefix: str, names: Sequence[str], indices: Sequence[int] = (0,)) -> list[BlockStack]:
        return [BlockStack(f"{prefix}.{name}", builders[name], indices) for name in names]

    def further(depth: int) -> Iterator[list[BlockStack]]:
        name = f"mtp.{depth - 1}"
        yield [BlockStack(f"{name}.input", functools.partial(MtpInput, config, depth))]
        yield layer(name, kinds[-1])
        yield [BlockStack(f"{name}.head", functools.partial(MtpHead, config, depth))]

    def scan_groups(start: int, stop: int) -> Iterator[list[BlockStack]]:
        # `fsdp` gathers a whole period's weights at once.
        for runs in periods(kinds[start:stop], 32) if layout.fsdp > 1 else periods(kinds[start:stop]):
            places = (range(start + run.start, start + run.stop, run.step) for run in runs)
            yield [block for run in places for block in layer("layers.{}", kinds[run[0]], run)]

    cut = min(crossed, default=0)
    tables = dict.fromkeys(name for name in (EMBEDDING, head_table(config)) if shares_tables(config))
    return Architecture(
        scan_groups=[
            [BlockStack("embedding", builders["embedding"])],
            *scan_groups(0, cut),
            *scan_groups(cut, config.layers),
            [BlockStack("head", builders["head"])],
        ],
        shared=[BlockStack(name, functools.partial(vocabulary, config, layout)) for name in tables],
        in_training=[stretch for depth in range(1, config.mtp_layers + 1) for stretch in further(depth)],
    )


def with_encoder(architecture: Architecture, config: ModelConfig, layer: Builder) -> Architecture:
    """The encoder runs right before the first layer that attends to it."""
    scan_groups = list(architecture.scan_groups)
    place = next(n for n, stretch in enumerate(scan_groups) if any(x.name.endswith(".cross") for x in stretch))
    scan_groups[place:place] = [
        [BlockStack("encoder.layers.{}", layer, range(config.of_encoder.layers))],
        [BlockStack("encoder.end", functools.partial(EncoderEnd, config))],
    ]
    return architecture._replace(scan_groups=scan_groups)
