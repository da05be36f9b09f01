"""The parts that Hopper kernels are made of: ring buffers, tensor-core accumulators, warp specialization, launch.

The attention, MoE, Mamba and FP8 kernels use them. They are written in Pallas, JAX's kernel language, for its Mosaic
GPU backend. Each part also runs in that backend's interpreter, so a CPU tests the code that runs on a GPU.

A warpgroup is 128 CUDA threads, and is what Pallas calls a "thread". A producer warpgroup loads tiles into shared
memory by TMA (Hopper's asynchronous copy). Consumer warpgroups multiply them by wgmma (its asynchronous matmul). A
persistent kernel launches one block for each streaming multiprocessor (SM), and each block loops over its tiles.

| Here                | In CUTLASS                                                |
| Ring                | PipelineTmaAsync, with its shared-memory stages           |
| Turns               | The ordered sequence barrier of a ping-pong kernel        |
| Accumulator.read    | warpgroup_wait<n>, then a read of the accumulator         |
| mainloop            | The collective mainloop of a warp-specialized GEMM        |
| store               | An epilogue's TMA store                                   |
| specialize          | The producer and consumer branches, with their setmaxnreg |
| persistent_loop     | A static persistent tile scheduler                        |

`plgpu.commit_smem()` is the fence between a thread's own accesses to shared memory and those of TMA or wgmma.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels.interpreter import interpret
from mxla.kernels.target import Target
from mxla.kernels.tuning import table_for

type Ref = Any  # A Pallas reference to global memory, shared memory or a barrier.

ROWS = 64  # Rows of one wgmma, and so of one warpgroup's tile.


@dataclasses.dataclass(frozen=True)
class Chip:
    """Where a kernel runs: on a GPU of any generation with this many SMs, or in the interpreter."""

    multiprocessors: int = 132  # As in an H100 SXM.
    interpreted: bool = False
    detect_races: bool = False  # In the interpreter only.
    tuning: tuple[tuple[str, str, Any], ...] = ()  # A kernel's name, one of its parameters, and the value.

    def with_tuning(self, kernels: Mapping[str, Mapping[str, Any]]) -> Self:
        """Returns a copy with this tuned table, which maps a kernel's name to parameters such as its tile sizes."""
        entries = []
        for kernel, parameters in kernels.items():
            entries += [(kernel, name, value) for name, value in parameters.items()]
        return dataclasses.replace(self, tuning=tuple(sorted(entries)))

    def tuned(self, kernel: str, **defaults: Any) -> dict[str, Any]:
        """Returns a kernel's parameters: the defaults, overridden by this chip's tuned table."""
        overrides = {name: value for owner, name, value in self.tuning if owner == kernel}
        if unknown := overrides.keys() - defaults.keys():
            raise ValueError(f"the tuned table gives {kernel} the unknown parameters {sorted(unknown)}")
        return defaults | overrides


INTERPRETER = Chip(multiprocessors=2, interpreted=True)


def chip_of(target: Target) -> Chip:
    """Returns the chip for the device that is compiled for: a GPU with its tuned table, or a CPU's interpreter."""
    return Chip(target.multiprocessors).with_tuning(table_for(target).kernels) if target.gpu else INTERPRETER


def needs_hopper(target: Target) -> str | None:
    """Returns why no Hopper kernel runs on this device, or None if they do. A CPU runs them in the interpreter."""
    return "it needs a Hopper GPU (H100, H200)" if target.gpu and not target.hopper else None


def needs_bfloat16(dtype: str, target: Target) -> str | None:
    """Returns why the Hopper kernels cannot take this dtype, or None if they can. The interpreter takes any."""
    return "it needs precision.compute=bfloat16" if target.gpu and dtype != "bfloat16" else None


class Ring(NamedTuple):
    """A ring buffer of shared-memory slots, which one producer fills by TMA and the consumers read in turn.

    A method's `count` is the number of fills that came before, which selects the slot.
    """

    buffers: tuple[Ref, ...]  # Each is [stages, ...]: a slot holds one tile of each.
    full: Ref  # A barrier for each slot, which TMA signals when the slot's tiles have arrived.
    free: Ref  # A barrier for each slot, which the consumers signal when they are done with it.

    @classmethod
    def of(cls, *tiles: tuple[Sequence[int], Any], stages: int, consumers: int) -> "Ring":
        """Declares a ring with `stages` slots, each holding one tile of each (shape, dtype).

        Passed among a kernel's `scratch_types`, it is allocated in shared memory and reaches the body as a `Ring`.
        """
        return cls(
            tuple(plgpu.SMEM((stages, *shape), dtype) for shape, dtype in tiles),
            plgpu.Barrier(num_arrivals=len(tiles), num_barriers=stages),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        )

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def open(self) -> None:
        """Marks all slots as free. Each consumer calls this first."""
        for slot in range(self.stages):
            plgpu.barrier_arrive(self.free.at[slot])

    def close(self) -> None:
        """Waits until all slots are free. The producer calls this last, so that every arrival has been waited for."""
        for slot in range(self.stages):
            plgpu.barrier_wait(self.free.at[slot])

    def fill(self, count: Array, *sources: Ref) -> None:
        """Waits until the slot is free, then starts to copy one tile from each source in global memory."""
        self.fill_parts(count, *zip(sources, self.tiles(count), strict=True))

    def fill_parts(self, count: Array, *copies: tuple[Ref, Ref]) -> None:
        """Like `fill`, for at most as many copies as a slot has tiles. Each is a source, and a part of those tiles."""
        slot = remainder(count, self.stages)
        plgpu.barrier_wait(self.free.at[slot])
        for source, part in copies:
            plgpu.copy_gmem_to_smem(source, part, self.full.at[slot])
        for _ in self.buffers[len(copies) :]:
            plgpu.barrier_arrive(self.full.at[slot])

    def wait(self, count: Array) -> list[Ref]:
        """Waits until the slot's tiles have arrived, and returns them."""
        plgpu.barrier_wait(self.full.at[remainder(count, self.stages)])
        return self.tiles(count)

    def tiles(self, count: Array) -> list[Ref]:
        """Returns the slot's tiles without waiting for them."""
        return [buffer.at[remainder(count, self.stages)] for buffer in self.buffers]

    def release(self, count: Array) -> None:
        """Tells the producer that this consumer is done with the slot."""
        plgpu.barrier_arrive(self.free.at[remainder(count, self.stages)])


class Turns(NamedTuple):
    """Lets the consumers do one part of their work in turn (ping-pong scheduling). Each must take as many turns."""

    barriers: Ref  # One for each consumer.

    @classmethod
    def of(cls, consumers: int) -> "Turns":
        """Declares the barriers, for a kernel's `scratch_types`."""
        return cls(plgpu.Barrier(num_barriers=consumers))

    def wait(self, warpgroup: Array | int) -> None:
        """Waits for this consumer's turn."""
        plgpu.barrier_wait(self.barriers.at[warpgroup])

    def pass_on(self, warpgroup: Array | int) -> None:
        """Gives the next consumer its turn."""
        plgpu.barrier_arrive(self.barriers.at[remainder(jnp.int32(warpgroup) + 1, self.barriers.shape[0])])

    def around(self, warpgroup: Array, work: Callable[[], None]) -> None:
        """Runs all of a consumer's work. The last consumer gives the first turn, and the first takes back the last."""
        pl.when(warpgroup == self.barriers.shape[0] - 1)(lambda: self.pass_on(warpgroup))
        work()
        pl.when(warpgroup == 0)(lambda: self.wait(0))


class Accumulator:
    """Float32 registers that the tensor cores add products to, asynchronously."""

    def __init__(self, ref: Ref) -> None:
        self._ref = ref

    def add(self, a: Array | Ref, b: Ref) -> None:
        """Starts `self += a @ b`. The operands must stay untouched until it is done."""
        plgpu.wgmma(self._ref, a, b)

    def read(self, *, leave_in_flight: int = 0) -> Array:
        """Waits for all but the `leave_in_flight` latest wgmmas of this warpgroup, then reads."""
        return plgpu.wgmma_accumulator_load(self._ref, wait_n=leave_in_flight)


class _InterpretedAccumulator(Accumulator):
    """An accumulator that reads its operands at issue and again at completion, for the race detector to see.

    The interpreter's own wgmma hides its operands from the detector, and in jax 0.11.2 takes none from registers. This
    class also refuses a read of a product that is still in flight.
    """

    def __init__(self, value: Array, in_flight: list[tuple[Accumulator, Ref, Ref]]) -> None:
        self._value = value
        self._in_flight = in_flight

    def add(self, a: Array | Ref, b: Ref) -> None:
        self._value += jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)
        self._in_flight.append((self, a, b))

    def read(self, *, leave_in_flight: int = 0) -> Array:
        if len(self._in_flight) > leave_in_flight:
            while len(self._in_flight) > leave_in_flight:
                _, a, b = self._in_flight.pop(0)
                _ = a[...], b[...]
            plgpu.commit_smem()  # A plain read needs a fence before TMA may overwrite it.
        if any(owner is self for owner, _, _ in self._in_flight):
            raise RuntimeError("an accumulator is read while its product is in flight")
        return self._value


# The products in flight while an interpreted `accumulate` is traced. Nested ones share a warpgroup's single queue.
_in_flight: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("in_flight")


def accumulate[T](chip: Chip, body: Callable[..., T], *starts: Array | tuple[int, int]) -> T:
    """Calls `body` with one Accumulator for each start, which is an initial value or the shape of zeros."""
    if chip.interpreted:
        in_flight = _in_flight.get([])
        values = [jnp.zeros(s, jnp.float32) if isinstance(s, tuple) else s for s in starts]
        token = _in_flight.set(in_flight)
        try:
            return body(*(_InterpretedAccumulator(value, in_flight) for value in values))
        finally:
            _in_flight.reset(token)

    def scoped(*refs: Ref) -> T:
        for ref, start in zip(refs, starts, strict=True):
            if not isinstance(start, tuple):
                ref[...] = start
        return body(*map(Accumulator, refs))

    shapes: list[Any] = [start if isinstance(start, tuple) else start.shape for start in starts]
    return pl.run_scoped(scoped, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))


def product(chip: Chip, a: Array | Ref, b: Ref, start: Array | None = None) -> Array:
    """Returns `start + a @ b` from the tensor cores, after waiting for it."""

    def body(total: Accumulator) -> Array:
        total.add(a, b)
        return total.read()

    return accumulate(chip, body, (a.shape[0], b.shape[1]) if start is None else start)


def mainloop(
    chip: Chip, ring: Ring, count: Array, steps: Array | int, operands: Callable[..., list[tuple[Ref, Ref]]]
) -> list[Array]:
    """Runs a matmul's main loop over the ring's next `steps` fills, after the `count` that came before.

    `operands` picks pairs (a, b) from a slot's tiles, and the result has the sum of `a @ b` for each pair. A step's
    products start before those of the step before are waited for, so the tensor cores never idle. It waits for and
    releases each slot itself.
    """
    shapes = [(a.shape[0], b.shape[1]) for a, b in operands(*ring.tiles(count))]

    def release(step: Array | int, leave_in_flight: int) -> None:
        """Waits for all but the `leave_in_flight` latest products, then frees the slot of `step`, if there is one."""
        if not chip.interpreted:
            plgpu.wgmma_wait(leave_in_flight)

        @pl.when(step >= 0)
        def _() -> None:
            if chip.interpreted:  # The race detector sees the operands in use until here.
                _ = [tile[...] for tile in ring.tiles(count + step)]
                plgpu.commit_smem()
            ring.release(count + step)

    def interpreted(step: Array, totals: list[Array]) -> list[Array]:
        pairs = operands(*ring.wait(count + step))
        products = [jnp.dot(a[...], b[...], preferred_element_type=jnp.float32) for a, b in pairs]
        release(step - 1, leave_in_flight=len(pairs))
        return list(map(jnp.add, totals, products))

    def compiled(*totals: Ref) -> list[Array]:
        @pl.loop(0, steps)
        def _(step: Array) -> None:
            for total, (a, b) in zip(totals, operands(*ring.wait(count + step)), strict=True):
                plgpu.wgmma(total, a, b)
            release(step - 1, leave_in_flight=len(totals))

        release(steps - 1, leave_in_flight=0)
        return [total[...] for total in totals]

    if not chip.interpreted:
        return pl.run_scoped(compiled, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))
    totals = lax.fori_loop(0, steps, interpreted, [jnp.zeros(shape, jnp.float32) for shape in shapes])
    release(steps - 1, leave_in_flight=0)
    return totals


def store(value: Array, staging: Ref, target: Ref, *, add: bool = False) -> None:
    """Writes `value` to `target` in global memory, through the shared-memory buffer `staging`, without waiting.

    With `add`, the value is added atomically to what is there.
    """
    finish_stores()
    staging[...] = value.astype(staging.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, target, reduction_op="add" if add else None)


def finish_stores(*, leave_in_flight: int = 0) -> None:
    """Waits until the staging buffers of all but the latest of this warpgroup's stores may be written again."""
    plgpu.wait_smem_to_gmem(leave_in_flight, wait_read_only=True)


def zeros(columns: int) -> Array:
    """Returns a float32 tile of zeros [ROWS, columns] in the register layout of wgmma."""
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)


def tile_slice(index: Array | int, size: int) -> pl.Slice:
    """Returns the slice of tile number `index`, among tiles of `size` elements."""
    return pl.ds(index * size, size)


def load_tile(ref: Ref) -> Array:
    """Loads a warpgroup's tile from shared memory, as float32."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA).astype(jnp.float32)


def load_rows(ref: Ref) -> Array:
    """Loads one value for each row of a warpgroup's tile."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def by_row(x: Array, like: Array) -> Array:
    """Broadcasts one value for each row across the columns of `like`."""
    return lax.broadcast_in_dim(x, like.shape, [0])


def by_column(ref: Ref, like: Array) -> Array:
    """Loads one value for each column from shared memory, and broadcasts it down the rows of `like`."""
    return lax.broadcast_in_dim(plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(0)), like.shape, [1])


def unhoisted(x: Array, counter: Array) -> Array:
    """Returns `x`, made to look as if it changed with a loop's counter (which stays below 2**30).

    The compiler then computes the addresses derived from it where they are used, and does not keep them in registers.
    """
    return x + (counter >> 30)


def remainder(x: Array, n: int) -> Array:
    """Returns `x % n` for x >= 0, without the sign correction that `%` compiles to."""
    is_power_of_two = n & (n - 1) == 0
    return x & (n - 1) if is_power_of_two else lax.rem(x, jnp.int32(n))


def quotient(x: Array, n: int) -> Array:
    """Returns `x // n` for x >= 0, without the sign correction that `//` compiles to."""
    return lax.div(x, jnp.int32(n))


def divide(x: Array, n: int) -> tuple[Array, Array]:
    """Returns `divmod(x, n)` for x >= 0."""
    return quotient(x, n), remainder(x, n)


def persistent_loop[C](count: Array | int, chip: Chip, process: Callable[[Array, C], C], carry: C) -> None:
    """Deals `count` work items to the blocks in turn, and calls `process(item, carry)` on this block's items.

    `carry` is the loop's state: each call returns the value that the next one gets. The kernel must be launched with
    `blocks=chip.multiprocessors`, which is the stride of this loop.
    """
    block = lax.axis_index("block")
    blocks = chip.multiprocessors
    rounds = quotient(count - block + blocks - 1, blocks)
    lax.fori_loop(0, rounds, lambda n, carry: process(block + n * blocks, carry), carry)


def specialize(
    consumers: int, rings: Sequence[Ring], produce: Callable[[], None], consume: Callable[[Array], None]
) -> None:
    """Warp specialization: the last warpgroup runs `produce()`, and each other one `consume(its number)`.

    The producer gives most of its registers to the consumers, unless there is only one, which has enough. The kernel
    must be launched with `warpgroups=consumers + 1`. Each consumer opens all `rings`, so each must have been declared
    with this number of `consumers`.
    """
    warpgroup = lax.axis_index("warpgroup")
    producer_registers = 24  # For each CUDA thread.
    # An SM has 65,536 registers, or 512 per thread of a warpgroup. The consumers share 480, beside the producer's.
    consumer_registers = 480 // consumers

    def consumer() -> None:
        if consumers > 1:
            plgpu.set_max_registers(consumer_registers, action="increase")
        for ring in rings:
            ring.open()
        consume(warpgroup)
        plgpu.wait_smem_to_gmem(0)  # Leaves no store in flight.

    def producer() -> None:
        if consumers > 1:
            plgpu.set_max_registers(producer_registers, action="decrease")
        produce()
        for ring in rings:
            ring.close()

    lax.cond(warpgroup < consumers, consumer, producer)


def launch(chip: Chip, body: Callable[..., None], *, blocks: int, warpgroups: int, **types: Any) -> Callable[..., Any]:
    """Returns a function that launches `body` as a kernel of `blocks` thread blocks with `warpgroups` each.

    `types` are `out_type` and `scratch_types`. `body` gets references to the inputs, then the outputs, then the
    scratch. It finds its place with `lax.axis_index("block")` and `lax.axis_index("warpgroup")`.

    The compiler inserts no barriers of its own, so `body` must order its accesses to shared memory itself. Functions
    such as exp are the hardware's approximate ones.
    """
    return plgpu.kernel(
        body,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
        interpret=plgpu.InterpretGPUParams(detect_races=chip.detect_races) if chip.interpreted else None,
        **types,
    )


def call[T](kernel: Callable[..., T], chip: Chip, *args: Any, **options: Any) -> T:
    """Calls `kernel(*args, chip=chip, **options)`.

    An interpreted kernel runs in a host callback, because `jax.checkpoint` and `shard_map` accept that. `interpret`
    sends it to another process by its name, so `kernel` must be a module-level function.
    """
    bound = functools.partial(kernel, chip=chip, **options)
    if not chip.interpreted:
        return bound(*args)
    results = jax.eval_shape(bound, *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args))
    return jax.pure_callback(functools.partial(interpret, bound), results, *args, vmap_method="sequential")
