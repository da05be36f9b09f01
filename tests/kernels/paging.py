"""Sequences that enter a paged cache piece by piece, against attention in float64 NumPy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mxla.kernels.paged.backends import PagedShape
from mxla.kernels.paged.one_token import append_and_attend
from mxla.kernels.paged.pages import PAGE, KVRange, Pages, write_tokens
from mxla.kernels.rope import Rotation


class Case(NamedTuple):
    lengths: tuple[int, ...]  # The last `queries` positions of each row ask.
    queries: int = 1
    heads: int = 4
    groups: int = 2
    key_size: int = 64
    value_size: int = 64
    window: int | None = None
    latent: bool = False
    softcap: float | None = None
    sinks: bool = False

    def __str__(self):
        return "-".join(map(str, self))


CASES = [
    Case((300, 0, 64, 65, 1), groups=1),
    Case((450,), heads=3, groups=1, key_size=128, value_size=128),  # In several shares.
    Case((200, 9), queries=37, key_size=20, value_size=12, window=70),
    Case((500,), heads=2, groups=1, window=130),
    Case((130,), queries=2, heads=5, groups=1, key_size=576, value_size=512, latent=True),
    Case((70, 3), heads=2, groups=1, key_size=24, value_size=16, latent=True),
    Case((300, 0, 2), queries=2, window=200, softcap=1.5, sinks=True),
    Case((130,), heads=2, groups=1, key_size=256, value_size=256, sinks=True),
]


def assert_matches(attend, backend, case, dtype, tolerance):
    generator, rows, longest = np.random.default_rng(0), len(case.lengths), max(case.lengths)
    problem = PagedShape(case.heads, case.groups, case.key_size, case.value_size, dtype, case.latent)
    shapes = (case.heads, case.key_size), (case.groups, case.key_size), (case.groups, case.value_size)
    q, k, v = (generator.normal(size=(rows, longest, *shape)).astype(jnp.dtype(dtype)) for shape in shapes)
    v = k[..., : case.value_size] if case.latent else v
    columns = -(-min(longest, (case.window or longest) + case.queries + PAGE - 2) // PAGE)
    table = generator.permutation(rows * columns + 3)[3:].reshape(rows, columns).astype(np.int32)
    lengths, scale = np.array(case.lengths)[:, None], case.key_size**-0.5

    def reach(places):
        stop = np.where((places >= 0) & (places < lengths), places + 1, 0).astype(np.int32)
        return KVRange(table, np.maximum(stop - (case.window or longest), 0), stop)

    @jax.jit
    def write(pages, new, reach):
        return Pages(*(write_tokens(old, x, reach) for old, x in zip(pages, new, strict=True) if old is not None))

    # Other requests have left large keys and values, in the model's own channels.
    stale = zip(problem.empty(rows * columns + 3, PAGE, backend), shapes[1:], strict=True)
    pages = Pages(*(x.at[..., :size].set(50) for x, (_, size) in stale if x is not None))
    for first in range(0, longest, 50):
        places = np.arange(first, first + 50)[None].repeat(rows, axis=0)
        pages = write(pages, [x.take(places[0], axis=1, mode="clip") for x in (k, v)], reach(places))
    places = lengths + np.arange(-case.queries, 0)
    asking = q[np.arange(rows)[:, None], np.maximum(places, 0)]
    sinks = np.linspace(-1, 4, case.heads, dtype=np.float32) if case.sinks else None
    options = {"softcap": case.softcap, "sinks_H": sinks} if case.softcap or case.sinks else {}
    found = jax.jit(lambda *arrays: attend(*arrays, scale, case.value_size, **options))(asking, pages, reach(places))

    keys, values = (x.astype(np.float64).repeat(case.heads // case.groups, axis=2) for x in (k, v))
    scores = scale * np.einsum("bshk,bthk->bsht", asking.astype(np.float64), keys)
    scores = case.softcap * np.tanh(scores / case.softcap) if case.softcap else scores
    ago = places[..., None, None] - np.arange(longest)
    weights = np.exp(scores) * ((ago >= 0) & (ago < (case.window or longest)))
    total = weights.sum(-1, keepdims=True) + (np.exp(sinks)[:, None] if case.sinks else 0)
    wanted = np.einsum("bsht,bthv->bshv", weights / np.maximum(total, 1e-300), values)
    assert found.dtype == dtype
    np.testing.assert_allclose(np.asarray(found, np.float64), wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


class Step(NamedTuple):
    """A step of the fused kernel for one token."""

    lengths: tuple[int, ...]  # With the new token.
    heads: int = 4
    groups: int = 2
    size: int = 64
    rotated: int = 0  # Channels.
    interleaved: bool = False
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False

    def __str__(self):
        return "-".join(map(str, self))


STEPS = [
    Step((300, 0, 64, 65, 1), rotated=64),
    Step((450,), heads=7, groups=1, size=128, rotated=96),
    Step((500, 0, 1, 129), heads=16, groups=1, rotated=32, interleaved=True, window=130, softcap=1.5, sinks=True),
    Step((200, 2), heads=2, window=1),
]


def _rotated(x, angles, interleaved):
    pairs = angles.shape[-1]
    first, second = (
        np.s_[..., n : 2 * pairs : 2] if interleaved else np.s_[..., n * pairs : (n + 1) * pairs] for n in (0, 1)
    )
    turned = (x[first] + 1j * x[second]) * np.exp(1j * angles[:, None, None])
    x = x.copy()
    x[first], x[second] = turned.real, turned.imag
    return x


def assert_step_matches(step, chip, dtype, tolerance):
    """The whole cache is random, so a read or a write of a wrong place shows."""
    generator, rows, longest = np.random.default_rng(0), len(step.lengths), max(step.lengths)
    columns = -(-min(longest, (step.window or longest) + PAGE) // PAGE)
    table = generator.permutation(rows * columns + 3)[3:].reshape(rows, columns).astype(np.int32)
    cache_shape = rows * columns + 3, step.groups, PAGE, step.size
    shapes = (rows, step.groups, step.heads // step.groups + 2, step.size), cache_shape, cache_shape
    qkv, *pages = (generator.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes)
    stop = np.array(step.lengths, np.int32)[:, None]
    start = np.maximum(stop - (step.window or longest), 0)
    angles = generator.uniform(0, 6, (rows, step.rotated // 2))
    sinks = np.linspace(-1, 4, step.heads, dtype=np.float32) if step.sinks else None
    rotation = Rotation(*(f(angles)[:, None].astype(np.float32) for f in (np.cos, np.sin))) if step.rotated else None
    options = {"rotation": rotation, "interleaved": step.interleaved, "softcap": step.softcap, "sinks_H": sinks}
    scale = step.size**-0.5

    def run(qkv):
        found = append_and_attend(qkv, Pages(*pages), KVRange(table, start, stop), scale, chip=chip, **options)
        assert found[0].dtype == dtype
        return [np.asarray(x, np.float64) for x in jax.tree.leaves(found)]

    qk = _rotated(qkv[:, :, :-1].astype(np.float64), angles, step.interleaved)
    keys, values = (x.astype(np.float64) for x in pages)
    wanted = np.zeros((rows, 1, step.heads, step.size))
    for row in np.flatnonzero(stop):
        seen = np.arange(start[row, 0], stop[row, 0])
        page, place = table[row, seen // PAGE % columns], seen % PAGE
        keys[page[-1], :, place[-1]], values[page[-1], :, place[-1]] = qk[row, :, -1], qkv[row, :, -1]
        scores = scale * np.einsum("gqk,tgk->gqt", qk[row, :, :-1], keys[page, :, place])
        weights = np.exp(step.softcap * np.tanh(scores / step.softcap) if step.softcap else scores)
        total = weights.sum(-1, keepdims=True) + (np.exp(sinks).reshape(step.groups, -1, 1) if step.sinks else 0)
        wanted[row, 0] = np.einsum("gqt,tgk->gqk", weights / total, values[page, :, place]).reshape(step.heads, -1)
    for found, exact in zip(run(qkv), (wanted, keys, values), strict=True):
        np.testing.assert_allclose(found, exact, rtol=0, atol=tolerance * np.abs(exact).max())

    for part, fault in ((-2, -np.inf), (-1, np.nan)):  # In the new key, and in the new value.
        damaged = qkv.copy()
        damaged[::2, 0, part, 3] = fault
        out, *cache = run(damaged)
        assert np.isfinite(cache).all()
        assert np.isnan(out).any(axis=(1, 2, 3)).tolist() == [n % 2 == 0 and x > 0 for n, x in enumerate(step.lengths)]
