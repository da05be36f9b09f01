"""An architecture cut into stages. All ranks run one program, on arrays of the same shapes."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mxla.runtime.blocks import Architecture, Arrays, Statistics
from mxla.runtime.periods import periods
from mxla.runtime.sharded_model import ShardedModel
from mxla.runtime.stacked_modules import AbstractModule, StackedModule
from mxla.sharding.layout import Layout

type Kind = tuple[AbstractModule, ...]


class Layer(NamedTuple):
    """Blocks that stay together. The embedding is one too, but is not counted."""

    kind: Kind
    names: tuple[str, ...]
    counted: bool
    in_training: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Repeats of a period of layers, in a loop of fixed length that a stage runs or skips.

    On a GPU each condition makes the host wait, so a stage meets a few of them rather than one a layer.
    """

    period: tuple[Kind, ...]
    in_training: tuple[bool, ...]
    layers_SRP: np.ndarray  # By stage, repeat and place; -1 for a stage that skips it.


class PipelinedModel(ShardedModel):
    """A stack for each kind of block, in which every rank has its own, padded to the most that any has.

    A kind that only one rank has, such as the head, would be all padding on the others. It is sharded over the ranks
    instead, as the shared modules are, and gathered once a step.
    """

    def __init__(
        self,
        architecture: Architecture,
        layout: Layout,
        mesh: Mesh,
        split: Sequence[int],
        *,
        dtype: str,
        recompute: str,
        offload: Sequence[str] = (),
    ) -> None:
        super().__init__(architecture, layout, mesh, dtype, recompute, offload)
        self.split, self.layers = list(split), list(self._layers(architecture))
        counted = [number for number, layer in enumerate(self.layers) if layer.counted]
        cuts = [[*counted, counted[-1] + 1][count] for count in itertools.accumulate(split[:-1])]
        self.stages = [range(*edges) for edges in itertools.pairwise([0, *cuts, len(self.layers)])]
        templates = dict.fromkeys(template for layer in self.layers for template in layer.kind)
        self.member = {template: self._stack(template) for template in templates}
        self._store(self.member.values())
        rows = {name: row for member in self.blocks for row, name in enumerate(member.names)}
        self.rows = {template: np.zeros(len(self.layers), np.int32) for template in templates}  # By layer.
        for number, layer in enumerate(self.layers):
            for template, name in zip(layer.kind, layer.names, strict=True):
                self.rows[template][number] = rows[name]
        self.loops = self._loops()

    def _layers(self, architecture: Architecture) -> Iterator[Layer]:
        for in_training, scan_groups in enumerate((architecture.scan_groups, architecture.in_training)):
            for stretch in scan_groups:
                groups = [list(blocks) for _, blocks in itertools.groupby(stretch, lambda block: list(block.indices))]
                for repeat, blocks in itertools.product(range(len(stretch[0].indices)), groups):
                    names = tuple(block.name.format(block.indices[repeat]) for block in blocks)
                    kind = tuple(self.template(block.build) for block in blocks)
                    yield Layer(kind, names, "{}" in blocks[0].name, bool(in_training))

    def _stack(self, template: AbstractModule) -> StackedModule:
        ranks: list[list[str]] = [[] for _ in range(self.layout.pipeline)]
        for stage, numbers in enumerate(self.stages):
            layers = (self.layers[number] for number in numbers)
            ranks[stage % len(ranks)] += [x.names[x.kind.index(template)] for x in layers if template in x.kind]
        names, depth = [name for own in ranks for name in own], max(map(len, ranks))
        label = names[0] + f"+{len(names) - 1}" * (len(names) > 1)
        if staged := len(names) > depth:
            names = [name for own in ranks for name in own + [""] * (depth - len(own))]
        return StackedModule.named(label, tuple(names), template, self.layout, staged=staged)

    def _loops(self) -> list[Loop]:
        """One list in which each stage finds its own, in order. Stages that are alike share theirs."""
        loops: list[Loop] = []
        for stage, numbers in enumerate(self.stages):
            kinds, done = [(self.layers[n].kind, self.layers[n].in_training) for n in numbers], 0
            for runs in periods(kinds):
                period, in_training = zip(*(kinds[run[0]] for run in runs), strict=True)
                wanted = period, in_training, len(runs[0])
                later = [(loop.period, loop.in_training, loop.layers_SRP.shape[1]) for loop in loops[done:]]
                if wanted in later:
                    done += later.index(wanted)
                else:
                    skipped = np.full((len(self.stages), len(runs[0]), len(runs)), -1, np.int32)
                    loops.insert(done, Loop(period, in_training, skipped))
                loops[done].layers_SRP[stage] = numbers.start + np.transpose(runs)
                done += 1
        return loops

    def by_layer(self, statistics: Statistics) -> Arrays:
        found: dict[str, list] = {}
        for number, layer in enumerate(self.layers):
            for template in layer.kind:
                member = self.member[template]
                for name, x in statistics.get(member.label, {}).items():
                    found.setdefault(name, []).append(x[self.rows[template][number]] if len(member.names) > 1 else x)
        return {name: jnp.stack(parts) for name, parts in found.items()}
