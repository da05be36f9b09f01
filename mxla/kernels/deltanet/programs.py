"""The four kernels of the chunked gated delta rule, for every GPU generation.

Take one chunk and one head, with S the state that enters the chunk. D[i, j] is the decay from token j to token i, and
is zero unless i sees j. `entering` is the decay from S to a token, `leaving` that from a token to the chunk's end, and
`across` that over the chunk. Each token adds outer(k, u) to the state, where u is its *correction*:

    u = beta * (v - entering * (k @ S) - M @ u)         M = D * (k @ k.T), without its diagonal
    o = entering * (q @ S) + scores @ u                 scores = D * (q @ k.T)
    next S = across * S + k.T @ (leaving * u)

So u = solver @ (v - entering * (k @ S)), where solver = beta * inverse(I + M * beta.T) does not depend on the state.

| Kernel    | Over the chunks  | Computes                                     |
| matrices  | in parallel      | solver and scores                            |
| forward   | forward in time  | o, u and the states                          |
| backward  | backward in time | dv and the states' gradients                 |
| gradients | in parallel      | dq, dk, and the gradients of decays and beta |

A value head is cut into *pieces* of 64 channels, which are independent of each other. States are stored transposed.
Array names end in their dimensions: T tokens, C chunks, Q a chunk's tokens, H value heads, G key heads, K a key's
channels, N the pieces of all heads, and P a piece's channels.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels.deltanet.tiles import SIZE, Program, TileOps, Window
from mxla.kernels.hopper import divide, quotient, tile_slice

# The vectors that `gradients` writes.
SHARES = ("d_sums_at_i", "d_sums_at_j", "d_entering", "d_leaving", "d_across", "dv_dot_u", "do_dot_u")


class Operands(NamedTuple):
    """What the kernels read, with the batch joined into one sequence of whole chunks."""

    q_TGK: Array
    k_TGK: Array
    v_TNP: Array
    beta_HT: Array
    sums_HT: Array  # Running sums of the log decay within each chunk, in base 2.
    entering_HT: Array
    leaving_HT: Array
    across_HT: Array  # Each token has its chunk's.
    documents_T: Array  # Each token's document, counted within its chunk, as a float.


class _Place(NamedTuple):
    """What one step works on."""

    chunk: Array
    piece: Array  # Among those of all heads.
    key_piece: Array | int = 0


class _Windows:
    """Makes the windows of a program whose steps are at `place(item, step)` and take `key_size` channels of a key."""

    def __init__(self, x: Operands, place: Callable[[Array, Array], _Place], key_size: int) -> None:
        self._place = place
        self._key_size = key_size
        self._pieces_per_head = x.v_TNP.shape[1] // len(x.beta_HT)
        self._pieces_per_group = x.v_TNP.shape[1] // x.k_TGK.shape[1]

    def _window(
        self, array: Array | jax.ShapeDtypeStruct, tile: tuple[int, ...], index: Callable[..., tuple]
    ) -> Window:
        def at(item: Array, step: Array) -> tuple:
            place = self._place(item, step)
            return index(place, tile_slice(place.chunk, SIZE), tile_slice(place.key_piece, self._key_size))

        return Window(array, tile, at)

    def _head(self, place: _Place) -> Array:
        return quotient(place.piece, self._pieces_per_head)

    def keys(self, x_TGK: Array | jax.ShapeDtypeStruct) -> Window:
        def index(place: _Place, tokens: slice, channels: slice) -> tuple:
            return tokens, quotient(place.piece, self._pieces_per_group), channels

        return self._window(x_TGK, (SIZE, self._key_size), index)

    def values(self, x_TNP: Array | jax.ShapeDtypeStruct) -> Window:
        return self._window(x_TNP, (SIZE, SIZE), lambda place, tokens, _: (tokens, place.piece))

    def states(self, x_CNPK: Array | jax.ShapeDtypeStruct) -> Window:
        tile = SIZE, self._key_size
        return self._window(x_CNPK, tile, lambda place, _, channels: (place.chunk, place.piece, slice(None), channels))

    def matrix(self, x_CHQQ: Array | jax.ShapeDtypeStruct) -> Window:
        return self._window(x_CHQQ, (SIZE, SIZE), lambda place, *_: (place.chunk, self._head(place)))

    def by_head(self, x_HT: Array) -> Window:
        return self._window(x_HT, (SIZE,), lambda place, tokens, _: (self._head(place), tokens))

    def by_token(self, x_T: Array) -> Window:
        return self._window(x_T, (SIZE,), lambda _, tokens, __: (tokens,))

    def shares(self, shape: jax.ShapeDtypeStruct) -> Window:
        return self._window(shape, (SIZE,), lambda place, tokens, _: (place.key_piece, place.piece, tokens))


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _decayed(ops: TileOps, x_QQ: Array, *, diagonal: bool, transposed: bool = False) -> Array:
    """Returns x * D, or x * D.T. The exponent is capped, so that it stays finite where the mask is false."""
    at_i, at_j = (ops.by_column, ops.by_row) if transposed else (ops.by_row, ops.by_column)
    i_QQ = ops.iota(1 if transposed else 0)
    j_QQ = ops.iota(0 if transposed else 1)
    is_earlier_QQ = j_QQ <= i_QQ if diagonal else j_QQ < i_QQ
    sees_QQ = is_earlier_QQ & (at_i("documents", x_QQ) == at_j("documents", x_QQ))
    return jnp.where(sees_QQ, x_QQ * jnp.exp2(jnp.minimum(at_i("sums", x_QQ) - at_j("sums", x_QQ), 0.0)), 0.0)


def matrices(x: Operands) -> Program:
    """Returns the program that computes `solver` and `scores`, each [C, H, Q, Q].

    The inverse doubles its finished diagonal blocks six times. Its entries lie within [-1, 1], so its products use
    float16, which has three more bits than bfloat16.
    """
    heads, length = x.beta_HT.shape
    pieces_per_head = x.v_TNP.shape[1] // heads
    dtype = x.k_TGK.dtype

    def place(item: Array, _: Array) -> _Place:
        chunk, head = divide(item, heads)
        return _Place(chunk, head * pieces_per_head)

    def step(ops: TileOps, carry: tuple) -> tuple:
        # The scores come first: after the inverse, the Triton kernel spills registers with keys of 64 channels.
        scores_QQ = ops.dot(ops.operand("q"), ops.transposed(ops.operand("k")))
        ops.write("scores", _decayed(ops, scores_QQ, diagonal=True))
        k_QK = ops.operand("k")
        lower_QQ = _decayed(ops, ops.dot(k_QK, ops.transposed(k_QK)), diagonal=False)
        lower_QQ *= ops.by_column("beta", lower_QQ)
        # Its highest bit is the size of the smallest aligned block that holds both tokens, halved.
        distance_QQ = ops.iota(0) ^ ops.iota(1)
        inverse_QQ = jnp.where(distance_QQ == 0, 1.0, jnp.where(distance_QQ == 1, -lower_QQ, 0.0))
        lower = ops.stage("lower", lower_QQ)
        for level in range(1, SIZE.bit_length() - 1):
            inverse = ops.stage(f"inverse{level % 2}", inverse_QQ)
            joining_QQ = jnp.where(distance_QQ >> level == 1, -ops.dot(inverse, lower), 0.0)
            inverse_QQ = ops.dot(joining_QQ, inverse, start=inverse_QQ)
        ops.write("solver", inverse_QQ * ops.by_row("beta", inverse_QQ))
        return carry

    at = _Windows(x, place, x.k_TGK.shape[2])
    matrix = at.matrix(jax.ShapeDtypeStruct((length // SIZE, heads, SIZE, SIZE), dtype))
    return Program(
        name="deltanet_matrices",
        items=length // SIZE * heads,
        steps=1,
        inputs={
            "q": at.keys(x.q_TGK),
            "k": at.keys(x.k_TGK),
            "beta": at.by_head(x.beta_HT),
            "sums": at.by_head(x.sums_HT),
            "documents": at.by_token(x.documents_T),
        },
        outputs={"solver": matrix, "scores": matrix},
        phases=[step],
        scratch=dict.fromkeys(("lower", "inverse0", "inverse1"), jnp.float32 if dtype == jnp.float32 else jnp.float16),
    )


def _recurrence(
    name: str,
    step: Callable[[TileOps, tuple], tuple],
    x: Operands,
    *,
    solver_CHQQ: Array,
    scores_CHQQ: Array,
    values_TNP: Array,
    outputs: tuple[str, ...],
    rows: int,
    reverse: bool,
) -> Program:
    """Returns a program in which each piece of each of the `rows` carries a state through its chunks.

    It writes the `states`, and an array like the values for each of `outputs`.
    """
    length, pieces, _ = values_TNP.shape
    key_size = x.k_TGK.shape[2]
    steps = length // SIZE // rows

    def place(item: Array, step: Array) -> _Place:
        row, piece = divide(item, pieces)
        return _Place(row * steps + (steps - 1 - step if reverse else step), piece)

    at = _Windows(x, place, key_size)
    states = at.states(jax.ShapeDtypeStruct((length // SIZE, pieces, SIZE, key_size), values_TNP.dtype))
    return Program(
        name=name,
        items=rows * pieces,
        steps=steps,
        inputs={
            "q": at.keys(x.q_TGK),
            "k": at.keys(x.k_TGK),
            "values": at.values(values_TNP),
            "solver": at.matrix(solver_CHQQ),
            "scores": at.matrix(scores_CHQQ),
            "entering": at.by_head(x.entering_HT),
            "leaving": at.by_head(x.leaving_HT),
            "across": at.by_head(x.across_HT),
        },
        outputs={"states": states} | dict.fromkeys(outputs, at.values(_like(values_TNP))),
        phases=[step],
        scratch=dict.fromkeys(("first", "second", "third"), values_TNP.dtype),
        carry_columns=(key_size,),
    )


def forward(x: Operands, solver_CHQQ: Array, scores_CHQQ: Array, *, rows: int) -> Program:
    """Returns the program that computes `o` and `u` [T, N, P], and the `states` [C, N, P, K] that enter the chunks."""

    def step(ops: TileOps, carry: tuple) -> tuple:
        (state_PK,) = carry
        # The order matters: most others make the Triton kernel spill registers.
        state_KP = ops.transposed(ops.write("states", state_PK))
        read_QP = ops.dot(ops.operand("k"), state_KP)
        residual = ops.stage("first", ops.load("values") - ops.by_row("entering", read_QP) * read_QP)
        u_QP = ops.dot(ops.operand("solver"), residual)
        u = ops.write("u", u_QP)
        o_QP = ops.dot(ops.operand("q"), state_KP)
        o_QP *= ops.by_row("entering", o_QP)
        ops.write("o", ops.dot(ops.operand("scores"), u, start=o_QP))
        written = ops.stage("second", u_QP * ops.by_row("leaving", u_QP))
        return (ops.dot(ops.transposed(written), ops.operand("k"), start=state_PK * ops.by_row("across", state_PK)),)

    return _recurrence(
        "deltanet_forward",
        step,
        x,
        solver_CHQQ=solver_CHQQ,
        scores_CHQQ=scores_CHQQ,
        values_TNP=x.v_TNP,
        outputs=("o", "u"),
        rows=rows,
        reverse=False,
    )


def backward(x: Operands, solver_CHQQ: Array, scores_CHQQ: Array, do_TNP: Array, *, rows: int) -> Program:
    """Returns the program that computes `dv`, and as `states` the gradient of the state that leaves each chunk."""

    def step(ops: TileOps, carry: tuple) -> tuple:
        (d_state_PK,) = carry
        k_QK = ops.operand("k")
        du_QP = ops.dot(k_QK, ops.transposed(ops.write("states", d_state_PK)))
        du_QP *= ops.by_row("leaving", du_QP)
        du = ops.stage("first", ops.dot(ops.transposed(ops.operand("scores")), ops.operand("values"), start=du_QP))
        dv_QP = ops.dot(ops.transposed(ops.operand("solver")), du)
        ops.write("dv", dv_QP)
        entering_QP = ops.by_row("entering", dv_QP)
        by_keys = ops.stage("second", -entering_QP * dv_QP)
        by_queries = ops.stage("third", entering_QP * ops.load("values"))
        d_state_PK = ops.dot(ops.transposed(by_keys), k_QK, start=d_state_PK * ops.by_row("across", d_state_PK))
        return (ops.dot(ops.transposed(by_queries), ops.operand("q"), start=d_state_PK),)

    return _recurrence(
        "deltanet_backward",
        step,
        x,
        solver_CHQQ=solver_CHQQ,
        scores_CHQQ=scores_CHQQ,
        values_TNP=do_TNP,
        outputs=("dv",),
        rows=rows,
        reverse=True,
    )


def gradients(
    x: Operands,
    u_TNP: Array,
    states_CNPK: Array,
    do_TNP: Array,
    dv_TNP: Array,
    d_states_CNPK: Array,
    *,
    channels: int = SIZE,
) -> Program:
    """Returns the program that computes `dq` and `dk`, and the `SHARES`, each [K / channels, N, T].

    A work item is `channels` of one key head in one chunk, and its steps are the pieces of that head's value heads.
    A key has two parts in the result: it *reads* the state, as a query does, and it *writes* to it.

    Summed over the key's pieces and a head's pieces, the shares are the gradients of the decays, with `sums` taken in
    base e. Those of `d_across` add up over a chunk. `dv_dot_u`, which each key piece repeats, is beta squared times
    beta's gradient.

    D's diagonal is a constant, for the reason in `mamba.chunks.between`. So `dq` and `dk` lack its terms, which are
    `do_dot_u` times k and times q. Each key piece repeats `do_dot_u` too.
    """
    length, groups, key_size = x.k_TGK.shape
    pieces = u_TNP.shape[1]
    key_pieces = key_size // channels

    def place(item: Array, step: Array) -> _Place:
        rest, key_piece = divide(item, key_pieces)
        chunk, group = divide(rest, groups)
        return _Place(chunk, group * (pieces // groups) + step, key_piece)

    def along(ops: TileOps, name: str, gradient_QK: Array) -> Array:
        return (ops.load(name) * gradient_QK).sum(axis=1)

    def mixed(ops: TileOps, a: str, b: str, values: str, *, transposed: bool = False) -> Array:
        """Returns ((a @ b.T) * D) @ values, without D's diagonal."""
        products_QQ = ops.dot(ops.operand(a), ops.transposed(ops.operand(b)))
        return ops.dot(_decayed(ops, products_QQ, diagonal=False, transposed=transposed), ops.operand(values))

    def through_states(ops: TileOps, carry: tuple) -> tuple:
        dq_QK, dk_QK = carry
        by_query_QK = ops.dot(ops.operand("do"), ops.operand("states"))
        d_entering_Q = along(ops, "q", by_query_QK)
        dq_QK += by_query_QK * ops.by_row("entering", dq_QK)
        by_reader_QK = ops.dot(ops.operand("dv"), ops.operand("states"))
        ops.write("d_entering", d_entering_Q - along(ops, "k", by_reader_QK))
        dk_QK -= by_reader_QK * ops.by_row("entering", dk_QK)
        by_writer_QK = ops.dot(ops.operand("u"), ops.operand("d_states"))
        ops.write("d_leaving", along(ops, "k", by_writer_QK))
        ops.write("d_across", along(ops, "states", ops.load("d_states")))
        ops.write("dv_dot_u", along(ops, "dv", ops.load("u")))
        ops.write("do_dot_u", along(ops, "do", ops.load("u")))
        return dq_QK, dk_QK + by_writer_QK * ops.by_row("leaving", dk_QK)

    # D[i, j] grows with the sum at i, and falls with that at j. Both sides round the same weights alike, so that
    # their terms cancel as they should.
    def as_later_token(ops: TileOps, carry: tuple) -> tuple:
        dq_QK, dk_QK = carry
        by_query_QK = mixed(ops, "do", "u", "k")
        d_sums_Q = along(ops, "q", by_query_QK)
        dq_QK += by_query_QK
        by_reader_QK = mixed(ops, "dv", "u", "k")
        ops.write("d_sums_at_i", d_sums_Q - along(ops, "k", by_reader_QK))
        return dq_QK, dk_QK - by_reader_QK

    def as_earlier_token(ops: TileOps, carry: tuple) -> tuple:
        dq_QK, dk_QK = carry
        by_writer_QK = mixed(ops, "u", "do", "q", transposed=True)
        by_writer_QK -= mixed(ops, "u", "dv", "k", transposed=True)
        ops.write("d_sums_at_j", along(ops, "k", by_writer_QK))
        return dq_QK, dk_QK + by_writer_QK

    at = _Windows(x, place, channels)
    share = at.shares(jax.ShapeDtypeStruct((key_pieces, pieces, length), jnp.float32))
    return Program(
        name="deltanet_gradients",
        items=length // SIZE * groups * key_pieces,
        steps=pieces // groups,
        inputs={
            "q": at.keys(x.q_TGK),
            "k": at.keys(x.k_TGK),
            "u": at.values(u_TNP),
            "do": at.values(do_TNP),
            "dv": at.values(dv_TNP),
            "states": at.states(states_CNPK),
            "d_states": at.states(d_states_CNPK),
            "sums": at.by_head(x.sums_HT),
            "entering": at.by_head(x.entering_HT),
            "leaving": at.by_head(x.leaving_HT),
            "documents": at.by_token(x.documents_T),
        },
        outputs=dict.fromkeys(SHARES, share) | dict.fromkeys(("dq", "dk"), at.keys(_like(x.k_TGK))),
        # If `through_states` comes first, the Triton kernel spills registers.
        phases=[as_later_token, as_earlier_token, through_states],
        carry_columns=(channels, channels),
        results=("dq", "dk"),
    )
