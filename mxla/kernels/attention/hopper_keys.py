"""Flash attention's backward kernel for dk and dv on Hopper, which can give dq as well.

It is written in Pallas, JAX's kernel language, and `attention/hopper.py` calls it. A warpgroup is 128 CUDA threads, TMA
is Hopper's asynchronous copy, and wgmma its asynchronous matmul. A block is a CUDA thread block.

With do the output's gradient, lse the forward pass's log-sum-exp, and delta = rowsum(out * do) - dlse, and with all
tiles of scores transposed, so that their rows are keys:

    p  = exp(scale * k @ q.T - lse), and 0 outside the mask
    dp = v @ do.T
    ds = p * (dp - delta)
    dv = p @ do
    dk = scale * ds @ q
    dq = scale * ds.T @ k

The kernel takes the exponential in base 2, so it multiplies the scores by log2(e), and gets lse in base 2.
`Scoring` adds any soft-cap.

A block keeps one tile of k and v in shared memory (the held tile), and loops over the tiles of q and do that see it
(the streamed tiles), for each query head of a head split. A head split is all query heads of one key/value head, or
fewer if SMs would stand idle; XLA then sums over the splits. One producer warpgroup loads by TMA, and each consumer
warpgroup sums dk and dv for 64 keys in its registers. A step is one streamed tile of one query head, and `index` counts
the steps of one held tile. A range's `steps`, below, counts only its streamed tiles.

With `with_queries`, each step also adds the previous step's share of dq to global memory atomically. That saves the two
matmuls that a separate kernel repeats, but sums in no fixed order, and is fast only while those sums stay in L2.

Array names end in their dimensions: T tokens of the flattened batch, H query heads, G key/value heads, K key size,
V value size, R a consumer's keys (ROWS = 64), C a streamed tile's queries.

Shared parts, from kernels/hopper.py:
    Ring: a TMA pipeline of shared-memory stages, like CUTLASS's PipelineTmaAsync. The producer calls `fill`, and each
        consumer `wait` and then `release`. Their first argument counts the earlier fills, and so selects the stage.
    accumulate, Accumulator: float32 registers that start as zeros of a shape, or as a value. `add(a, b)` issues an
        asynchronous wgmma, and `read(leave_in_flight=n)` first waits for all but the n latest, like warpgroup_wait<n>.
    product(chip, a, b, start): start + a @ b, as a wgmma that is waited for.
    store(value, staging, target): an asynchronous TMA store, through the shared-memory buffer `staging`.
        `finish_stores` waits until that buffer may be written again.
    by_column: broadcasts a vector that has one value for each column over a tile.
    unhoisted(x, counter): x, in a form that stops the compiler from keeping derived addresses in registers.
    Ref: a pointer to global or shared memory. Chip: the GPU's SM count and tuned sizes, or the CPU interpreter.
From tiles.py and hopper_tiles.py:
    Tiling: the tokens in a held tile (`held`) and in a streamed tile (`streamed`), and the stages of their rings.
        Its `order` trades the overlap of a step's matmuls for registers.
    TileRange: the `steps` streamed tiles, from `first` on, that a held tile needs. `masked` sets the entries
        outside the held tokens' intervals of visible positions to `fill`.
    Saved: what the backward pass reads, which is q, k, v, do, lse (in base 2) and delta.
From hopper_schedule.py:
    TileSchedule, WorkTable: the persistent tile scheduler, and its table of each block's held tiles and of the mask.
        A callback gets the block's counts of finished held tiles (`tiles_done`) and streamed tiles (`steps_done`),
        which index the rings. It returns how many tiles it has streamed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.attention.hopper_schedule import TileSchedule, WorkTable
from mxla.kernels.attention.hopper_tiles import Tiling, masked
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.attention.tiles import Saved, Scoring, TileRange
from mxla.kernels.hopper import ROWS, Accumulator, Chip, Ref, Ring, Turns, tile_slice


class _DsExchange(NamedTuple):
    """The shared memory in which the two consumers swap score gradients, so that each computes half a tile of dq.

    A step's dq is computed a step later, so that one consumer can use the tensor cores while the other does not. Two
    slots are enough: a consumer publishes a step only once it has finished the dq of the step before.
    """

    ds_NRC: Ref  # N shared-memory slots, each for one step's ds of all held keys.
    ready: Ref  # A barrier for each slot, at which both consumers arrive.
    staging: Ref  # Each consumer's buffer for its TMA addition to dq.
    turns: Turns  # For the softmax. Left to themselves, the consumers may fall into step, and then overlap little.

    @classmethod
    def of(cls, tiling: Tiling, dtype: jnp.dtype) -> "_DsExchange":
        """Returns the scratch types of an exchange."""
        # With 128 queries, the addresses of the default 128-byte swizzle do not fit in the registers. This is as fast.
        swizzled = plgpu.TilingTransform((8, 16)), plgpu.SwizzleTransform(64)  # type: ignore[abstract]
        return cls(
            plgpu.SMEM((2, tiling.held, tiling.streamed), dtype),
            plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=2),
            plgpu.SMEM(
                (tiling.consumers, ROWS, ROWS), jnp.float32, transforms=swizzled if tiling.streamed > ROWS else ()
            ),
            Turns.of(tiling.consumers),
        )

    def publish(self, steps_done: Array, warpgroup: Array, ds_RC: Array) -> None:
        """Writes this consumer's rows of a step's score gradients, and signals that they are there."""
        self.ds_NRC[steps_done & 1, tile_slice(warpgroup, ROWS)] = ds_RC
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.ready.at[steps_done & 1])

    def wait(self, steps_done: Array) -> None:
        """Waits until both consumers have published this step."""
        plgpu.barrier_wait(self.ready.at[steps_done & 1])

    def operands(self, steps_done: Array, warpgroup: Array, keys: Ref) -> tuple[Ref, Ref]:
        """Returns the two factors of this consumer's 64 x 64 half of a step's dq."""
        ds = self.ds_NRC.at[steps_done & 1]
        half = tile_slice(warpgroup, ROWS)
        if keys.shape[1] == ROWS:  # The tile has 128 queries of 64 channels, and the consumers split the queries.
            return ds.at[:, half].transpose((1, 0)), keys
        return ds.transpose((1, 0)), keys.at[:, half]  # It has 64 queries of 128 channels, and they split the channels.

    def add(self, chip: Chip, dq_RR: Array, warpgroup: Array, dq: Ref, tile: Array, head: Array) -> None:
        """Adds this consumer's half of the streamed `tile`'s dq to `dq`."""
        if dq.shape[2] == ROWS:
            target = dq.at[tile_slice(2 * tile + warpgroup, ROWS), head]
        else:
            target = dq.at[tile_slice(tile, ROWS), head, tile_slice(warpgroup, ROWS)]
        hopper.store(dq_RR, self.staging.at[warpgroup], target, add=not chip.interpreted)


class Streaming(NamedTuple):
    """The order of a block's steps, and the producer's loads for them."""

    saved: Saved
    work: WorkTable
    kv_ring: Ring
    query_ring: Ring
    tiling: Tiling
    splits: int  # Of all query heads.

    @property
    def heads_per_split(self) -> int:
        return self.saved.q_THK.shape[1] // self.splits

    def position(self, split: Array, index: Array, query_tiles: TileRange, tiles_done: Array) -> tuple[Array, Array]:
        """Returns the tile of queries (counted within its range) and the query head of step `index`.

        A block's held tiles go through their queries backwards and forwards in turn. Under a causal mask, the blocks
        of a round then start on the last tile together, or end on it together, and so share their tiles in L2.
        """
        count, head_in_split = hopper.divide(index, self.heads_per_split)
        tile_in_range = jnp.where(tiles_done & 1 == 0, query_tiles.steps - 1 - count, count)
        return tile_in_range, split * self.heads_per_split + head_in_split

    def load(self, split: Array, tile: Array, query_tiles: TileRange, tiles_done: Array, steps_done: Array) -> Array:
        """The producer's work for one tile of keys: load it, then each head's tiles of queries that see it."""
        saved = self.saved
        group = hopper.quotient(split, self.splits // saved.k_TGK.shape[1])
        rows = tile_slice(tile, self.tiling.held)
        held = saved.k_TGK.at[rows, group], saved.v_TGV.at[rows, group]
        self.kv_ring.fill(tiles_done, *held, *self.work.intervals(rows))

        @pl.loop(0, query_tiles.steps * self.heads_per_split)
        def _(index: Array) -> None:
            tile_in_range, head = self.position(split, index, query_tiles, tiles_done)
            columns = tile_slice(query_tiles.first + tile_in_range, self.tiling.streamed)
            matrices = (x.at[columns, head] for x in (saved.q_THK, saved.do_THV))
            vectors = (x.at[head, columns] for x in (saved.lse_HT, saved.delta_HT))
            self.query_ring.fill(steps_done + index, *matrices, *vectors)

        return query_tiles.steps * self.heads_per_split


def split_schedule(heads: int, groups: int, tiles: int, chip: Chip) -> TileSchedule:
    """Returns the schedule of `tiles` held tiles whose `heads` are head splits, for `groups` key/value heads.

    It has the fewest splits that keep the SMs 90% busy, or else those that keep them busiest.
    """
    schedules = [
        TileSchedule(splits, tiles, chip) for splits in range(groups, heads + 1, groups) if heads % splits == 0
    ]
    return max(schedules, key=lambda schedule: min(schedule.occupancy, 0.9))


@functools.partial(jax.jit, static_argnames=("scale", "softcap", "tiling", "chip", "with_queries"))
def key_gradients(
    saved: Saved,
    visible_queries: Intervals,
    *,
    scale: float,
    softcap: float | None = None,
    tiling: Tiling,
    chip: Chip,
    with_queries: bool,
) -> tuple[Array | None, Array, Array]:
    """Returns dq [T, H, K] if `with_queries` asks for it, dk [T, G, K] and dv [T, G, V].

    `visible_queries` has the interval of queries that see each key, and `scale` is the softmax scale. `with_queries`
    needs two consumers, and streamed tiles of 64 queries with a key size of 128 or of 128 queries with a key size of
    64. T must be a multiple of the streamed tile and of two held tiles.
    """
    length, heads, key_size = saved.q_THK.shape
    _, groups, value_size = saved.v_TGV.shape  # A group is one key/value head with its query heads.
    dtype = saved.q_THK.dtype
    consumers = tiling.consumers
    scoring = Scoring(scale, softcap)
    tiles = length // tiling.held
    schedule = split_schedule(heads, groups, tiles, chip)
    heads_per_split = heads // schedule.heads
    scores_shape = (ROWS, tiling.streamed)
    # Masking the scores is 3% faster than masking the weights. It takes more registers, and a cap needs finite scores.
    masks_scores = not softcap and (not with_queries or tiling.order == "rounded")

    def attention_key_gradients(
        saved: Saved, work: WorkTable, dk: Ref, dv: Ref, kv_ring: Ring, query_ring: Ring, exchange: _DsExchange | None
    ) -> None:
        """The kernel's body. Its arguments are the two inputs, the two outputs, and then shared memory."""

        streaming = Streaming(saved, work, kv_ring, query_ring, tiling, splits=schedule.heads)

        def compute(
            warpgroup: Array, split: Array, tile: Array, query_tiles: TileRange, tiles_done: Array, steps_done: Array
        ) -> Array:
            """A consumer's work for its 64 rows of one tile of keys: sum dk and dv over the streamed tiles."""
            steps = query_tiles.steps * heads_per_split
            kv_ring.wait(tiles_done)

            def my_warpgroup(index: Array) -> Array:
                """Returns this consumer's number, in a form that keeps its addresses out of the registers."""
                return hopper.unhoisted(warpgroup, steps_done + index)

            def my_tiles(index: Array) -> list[Ref]:
                """Returns this consumer's rows of k and v, and the starts and stops of the queries that see them."""
                return [x.at[tile_slice(my_warpgroup(index), ROWS)] for x in kv_ring.tiles(tiles_done)]

            def dq_operands(exchange: _DsExchange, index: Array) -> tuple[Ref, Ref]:
                """Returns the factors of this consumer's half of ds.T @ k, for the step before `index`."""
                keys, *_ = kv_ring.tiles(tiles_done)
                zero = hopper.unhoisted(jnp.int32(0), steps_done + index)  # Or constant addresses would fill registers.
                keys = keys.at[tile_slice(zero, tiling.held)]
                return exchange.operands(steps_done + index - 1 + zero, my_warpgroup(index), keys)

            def add_to_dq(exchange: _DsExchange, index: Array, dq_RR: Array) -> None:
                """Adds that product to dq in global memory."""
                tile_in_range, head = streaming.position(split, index - 1, query_tiles, tiles_done)
                # `dq_total`, the float32 sum in global memory, is made below, before the launch.
                dq = dq_total.at[tile] if chip.interpreted else dq_total
                # With `my_warpgroup`, the last addition would keep its own copy of the staging offsets in registers.
                exchange.add(chip, dq_RR, warpgroup, dq, query_tiles.first + tile_in_range, head)

            def next_step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                """Adds one streamed tile of one query head to the running sums `carry`, which are dk and dv."""
                q_CK, do_CV, lse_C, delta_C = query_ring.wait(steps_done + index)
                k_RK, v_RV, *intervals = my_tiles(index)

                def weights(s_RC: Array) -> Array:
                    """Returns the softmax weights."""
                    tile_in_range, _ = streaming.position(split, index, query_tiles, tiles_done)
                    if masks_scores:
                        s_RC = masked(query_tiles, s_RC, tile_in_range, intervals, fill=-jnp.inf)
                    p_RC = jnp.exp2(s_RC * scoring.factor - hopper.by_column(lse_C, s_RC))
                    return p_RC if masks_scores else masked(query_tiles, p_RC, tile_in_range, intervals, fill=0)

                def products(s: Accumulator, dp: Accumulator, dk: Accumulator, dv: Accumulator) -> tuple[Array, Array]:
                    """Runs one step's four matmuls in the order that `Tiling.order` names, and returns dk and dv."""
                    serial = tiling.order == "serial"
                    early = tiling.order == "early"
                    if exchange is not None:
                        exchange.turns.wait(warpgroup)
                    s.add(k_RK, q_CK.transpose((1, 0)))
                    if not serial:
                        dp.add(v_RV, do_CV.transpose((1, 0)))
                    s_RC = scoring.squashed(s.read(leave_in_flight=0 if serial else 1))  # That for dp may run on.
                    p_RC = weights(s_RC)
                    if tiling.order == "rounded":
                        p_RC = lax.optimization_barrier(p_RC.astype(dtype))
                    if exchange is not None:
                        exchange.turns.pass_on(warpgroup)
                    slope_RC = scoring.through_cap(p_RC, s_RC)  # Without a cap, this is p itself.
                    if early:
                        dv.add(p_RC.astype(dtype), do_CV)
                    if serial:
                        p_RC = lax.optimization_barrier(p_RC.astype(dtype))
                        slope_RC = lax.optimization_barrier(slope_RC.astype(dtype)) if softcap else p_RC
                        dv.add(p_RC, do_CV)
                        dp_RC = hopper.product(chip, v_RV, do_CV.transpose((1, 0)))
                    else:
                        dp_RC = dp.read(leave_in_flight=1 if early else 0)  # The matmul for dv may run on.
                    ds_RC = (slope_RC * (dp_RC - hopper.by_column(delta_C, p_RC))).astype(dtype)
                    if not early and not serial:
                        dv.add(p_RC.astype(dtype), do_CV)
                    if exchange is None:
                        dk.add(ds_RC, q_CK)
                        plgpu.commit_smem()  # Orders the reads of lse and delta before their refill.
                        return dk.read(), dv.read()
                    ds_RC = lax.optimization_barrier(ds_RC)
                    pl.when(index > 0)(lambda: exchange.wait(steps_done + index - 1))

                    def with_dq(dq: Accumulator) -> None:
                        """The first step drops its dq. A branch around a matmul would serialize them all."""
                        dq.add(*dq_operands(exchange, index))
                        dk.add(ds_RC, q_CK)
                        dq_RR = dq.read(leave_in_flight=1)  # The matmul for dk runs on during the stores.
                        exchange.publish(steps_done + index, my_warpgroup(index), ds_RC)
                        pl.when(index > 0)(lambda: add_to_dq(exchange, index, dq_RR))

                    hopper.accumulate(chip, with_dq, (ROWS, ROWS))
                    return dk.read(), dv.read()

                carry = hopper.accumulate(chip, products, scores_shape, scores_shape, *carry)
                query_ring.release(steps_done + index)
                return carry

            dk_RK, dv_RV = lax.fori_loop(
                0, steps, next_step, (hopper.zeros(columns=key_size), hopper.zeros(columns=value_size))
            )
            if exchange is not None:
                exchange.wait(steps_done + steps - 1)
                add_to_dq(exchange, steps, hopper.product(chip, *dq_operands(exchange, steps)))
            out_split, out_tile = work.reload(tiles_done, steps)
            rows = tile_slice(out_tile * consumers + my_warpgroup(steps), ROWS)
            k_RK, v_RV, *_ = my_tiles(steps)
            # The results go out through the held tile's shared memory.
            hopper.store(dv_RV, staging=v_RV, target=dv.at[rows, out_split])
            # The other consumer may still be reading these keys for dq, so the values' buffer serves twice.
            hopper.store(dk_RK * scale, staging=k_RK if exchange is None else v_RV, target=dk.at[rows, out_split])
            hopper.finish_stores()
            kv_ring.release(tiles_done)
            return steps

        turns = None if exchange is None else exchange.turns
        work.run_specialized(consumers, (kv_ring, query_ring), streaming.load, compute, turns)

    if with_queries:
        # The interpreter cannot add to global memory: there each tile of keys writes its own share.
        per_tile_axis = (tiles,) if chip.interpreted else ()
        # The zeros depend on an operand, so that XLA writes them just before this kernel, not for all layers at once.
        dq_total = jax.new_ref(jnp.broadcast_to(0 * saved.delta_HT[0, 0], (*per_tile_axis, *saved.q_THK.shape)))
    partial_sums = hopper.launch(
        chip,
        attention_key_gradients,
        blocks=schedule.blocks,
        warpgroups=consumers + 1,
        out_type=tuple(jax.ShapeDtypeStruct((length, schedule.heads, n), dtype) for n in (key_size, value_size)),
        scratch_types=(
            # kv_ring: k, v and the intervals.
            tiling.held_ring(dtype, key_size, value_size),
            # query_ring: q and do, then the vectors lse and delta.
            tiling.streamed_ring(dtype, key_size, value_size, vectors=2),
            _DsExchange.of(tiling, dtype) if with_queries else None,
        ),
    )(saved, schedule.table(visible_queries, tiling))
    dk_TGK, dv_TGV = (x.reshape(length, groups, -1, x.shape[-1]).sum(axis=2) for x in partial_sums)
    if not with_queries:
        return None, dk_TGK, dv_TGV
    # `jax.freeze` turns the mutable buffer back into an array.
    dq_THK = jax.freeze(dq_total).reshape(-1, *saved.q_THK.shape).sum(axis=0)
    return (dq_THK * scale).astype(dtype), dk_TGK, dv_TGV
