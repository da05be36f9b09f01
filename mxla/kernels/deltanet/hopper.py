"""Runs a `Program` of the delta rule on Hopper, as a persistent Mosaic GPU kernel.

The producer warpgroup loads each step's tiles by TMA into a `Ring`. One consumer warpgroup computes the step, with the
carry in its registers. Matrices leave through shared memory by TMA, and vectors are written directly. The parts are
those of kernels/hopper.py.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.deltanet import programs
from mxla.kernels.deltanet.tiles import SIZE, Program
from mxla.kernels.hopper import Chip, Ref, Ring


class _Ops:
    """The `TileOps` of one step. `buffers` is the shared memory of the scratch tiles and of the output matrices.

    `count` numbers the block's steps.
    """

    def __init__(
        self,
        chip: Chip,
        inputs: Mapping[str, Ref],
        buffers: Mapping[str, Ref],
        target: Callable[[str], Ref],
        count: Array,
    ) -> None:
        self._count = count
        self._chip = chip
        self._inputs = inputs
        self._buffers = buffers
        self._target = target

    def operand(self, name: str) -> Ref:
        return self._inputs[name]

    def load(self, name: str) -> Array:
        return hopper.load_tile(self._inputs[name])

    def by_row(self, name: str, like: Array) -> Array:
        return hopper.by_row(hopper.load_rows(self._inputs[name]), like)

    def by_column(self, name: str, like: Array) -> Array:
        return hopper.by_column(self._inputs[name], like)

    def iota(self, dimension: int) -> Array:
        iota = plgpu.broadcasted_iota(jnp.int32, (SIZE, SIZE), dimension=dimension, layout=plgpu.Layout.WGMMA)
        # Otherwise every mask would be computed once, and then occupy registers throughout the kernel.
        # Each mask depends on the rows, of which a thread has only two, so the columns can stay constants.
        return hopper.unhoisted(iota, self._count) if dimension == 0 else iota

    def zeros(self, columns: int) -> Array:
        return hopper.zeros(columns)

    def stage(self, name: str, value: Array) -> Ref:
        buffer = self._buffers[name]
        buffer[...] = value.astype(buffer.dtype)
        plgpu.commit_smem()
        return buffer

    def write(self, name: str, value: Array) -> Ref:
        if value.ndim == 1:
            self._target(name)[...] = value
            return None
        hopper.store(value, self._buffers[name], self._target(name))
        return self._buffers[name]

    def transposed(self, operand: Ref) -> Ref:
        return operand.transpose((1, 0))

    def dot(self, a: Ref | Array, b: Ref, start: Array | None = None) -> Array:
        return hopper.product(self._chip, a.astype(b.dtype) if isinstance(a, Array) else a, b, start)


@functools.partial(jax.jit, static_argnames=("name", "chip", "rows"))
def run(*arrays: Any, name: str, chip: Chip, **rows: int) -> dict[str, Array]:
    """Runs the program of this name in `programs.py` on its arguments, and returns its outputs by name."""
    program: Program = getattr(programs, name)(*arrays, **rows)

    def body(inputs: list[Ref], *refs: Any) -> None:
        *outputs, ring, buffers = refs
        targets = dict(zip(program.outputs, outputs, strict=True))

        def for_each_item(work: Callable[[Array, Array], None]) -> None:
            """Calls `work(item, the ring's fills before it)`."""

            def run_item(item: Array, fills: Array) -> Array:
                work(item, fills)
                return fills + program.steps

            hopper.persistent_loop(program.items, chip, run_item, carry=jnp.int32(0))

        def load(item: Array, fills: Array) -> None:
            @pl.loop(0, program.steps)
            def _(step: Array) -> None:
                windows = zip(inputs, program.inputs.values(), strict=True)
                ring.fill(fills + step, *(ref.at[window.at(item, step)] for ref, window in windows))

        def compute(item: Array, fills: Array) -> None:
            def opaque_count(step: Array) -> Array:
                """Returns the step's number in a form whose range the compiler cannot infer, as `unhoisted` needs.

                Each use needs its own call, because a branch on the number reveals its range.
                """
                return lax.optimization_barrier(fills + step)

            def ops_at(step: Array, tiles: Mapping[str, Ref]) -> _Ops:
                def target(name: str) -> Ref:
                    return targets[name].at[program.outputs[name].at(item, step)]

                return _Ops(chip, tiles, buffers, target, count=opaque_count(step))

            def advance(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                tiles = dict(zip(program.inputs, ring.wait(fills + step), strict=True))
                # Each of several phases is in a branch that is always taken.
                always = hopper.unhoisted(jnp.int32(0), opaque_count(step)) == 0
                for phase in program.phases:
                    run = functools.partial(phase, ops_at(step, tiles))
                    carry = lax.cond(always, run, lambda x: x, carry) if len(program.phases) > 1 else run(carry)
                plgpu.commit_smem()  # Orders this step's reads before the refill, and before the next step's writes.
                ring.release(fills + step)
                return carry

            carry = lax.fori_loop(0, program.steps, advance, tuple(map(hopper.zeros, program.carry_columns)))
            for result, value in zip(program.results, carry, strict=False):
                ops_at(jnp.int32(program.steps - 1), {}).write(result, value)

        hopper.specialize(1, [ring], lambda: for_each_item(load), lambda _: for_each_item(compute))

    body.__name__ = program.name
    buffers = {name: plgpu.SMEM((SIZE, SIZE), dtype) for name, dtype in program.scratch.items()}
    buffers |= {name: plgpu.SMEM(w.tile, w.array.dtype) for name, w in program.outputs.items() if len(w.tile) == 2}
    tiles = [(window.tile, window.array.dtype) for window in program.inputs.values()]
    kernel = hopper.launch(
        chip,
        body,
        blocks=chip.multiprocessors,
        warpgroups=2,
        out_type=tuple(window.array for window in program.outputs.values()),
        scratch_types=(Ring.of(*tiles, **chip.tuned("deltanet_chunks", stages=2), consumers=1), buffers),
    )
    return dict(zip(program.outputs, kernel([window.array for window in program.inputs.values()]), strict=True))
