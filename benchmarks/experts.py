"""The grouped matmul and a whole mixture of experts, against a dense matmul and PyTorch."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.measure import Row, median_seconds, mock_run, random_arrays, require_near
from mxla import Trainer
from mxla.config.moe import MoeConfig
from mxla.kernels import hopper
from mxla.kernels.moe.grouped import TILE
from mxla.kernels.moe.hopper_products import product
from mxla.kernels.moe.rows import Experts
from mxla.kernels.target import Kernels, Target
from mxla.layers import router
from mxla.sharding.experts import mix_experts
from mxla.sharding.layout import Layout


def grouped_matmul(experts: int = 8, width: int = 4096, hidden: int = 14336, rows: int = 8192) -> Iterator[Row]:
    """Groups have random sizes. The rows that pad ours to whole tiles cost time, and count for no FLOPs."""
    import torch

    from benchmarks.torch_peer import to_torch, wait

    counts = np.random.default_rng(0).multinomial(rows, [1 / experts] * experts)
    edges = np.cumsum([0, *-(-counts // TILE)], dtype=np.int32)
    places = np.concatenate([edge * TILE + np.arange(count) for edge, count in zip(edges, counts, strict=False)])
    x_TD, w_EDF = random_arrays((rows, width), (experts, width, hidden))
    x_RD = jnp.zeros((edges[-1] * TILE, width), x_TD.dtype).at[places].set(x_TD)
    w_DF = w_EDF[0]
    chip = hopper.chip_of(Target.of(jax.devices()[0]))
    ours = jax.jit(functools.partial(hopper.call, product, chip, transposed=False))
    ends = jnp.asarray(counts.cumsum(), jnp.int32)
    edges_E1 = jnp.asarray(edges)
    peer = functools.partial(torch._grouped_mm, *map(to_torch, (x_TD, w_EDF, ends)))
    require_near("the product", ours(x_RD, w_EDF, edges_E1)[places], peer().float().cpu())
    sides = lambda: ours(x_RD, w_EDF, edges_E1), lambda: jnp.dot(x_TD, w_DF), peer
    found, dense, grouped = (2e-12 * rows * width * hidden / t for t in median_seconds(*sides, calls=20, wait=wait))
    name = f"grouped matmul, {experts} x {width:,} x {hidden:,}, {rows:,} rows"
    yield Row(name, "TFLOP/s", found, "one dense matmul", dense, 0.85)
    yield Row(name, "TFLOP/s", found, "torch._grouped_mm", grouped, 1)


def _torch_layer(top_k: int, x_TD: Any, router_DE: Any, up_EDPF: Any, down_EFD: Any) -> Any:
    import torch

    best_TK, choices_TK = (x_TD.float() @ router_DE.float()).topk(top_k)
    sorted_N, order_N = choices_TK.flatten().sort(stable=True)
    ends_E = torch.searchsorted(sorted_N, torch.arange(len(up_EDPF), device=x_TD.device), right=True, out_int32=True)
    gate_NF, value_NF = torch._grouped_mm(x_TD[order_N // top_k], up_EDPF.flatten(2), ends_E).chunk(2, dim=1)
    y_ND = torch._grouped_mm(torch.nn.functional.silu(gate_NF) * value_NF, down_EFD, ends_E)
    y_TKD = y_ND[order_N.argsort()].unflatten(0, (-1, top_k))
    return (y_TKD * best_TK.softmax(dim=1)[..., None]).sum(dim=1).to(x_TD.dtype)


def layer(
    width: int = 4096, experts: int = 64, hidden: int = 1024, top_k: int = 4, tokens: int = 32768
) -> Iterator[Row]:
    """Router, permutation, experts and unpermutation, forward and backward."""
    import torch

    from benchmarks.torch_peer import to_torch, wait

    config = MoeConfig(experts=experts, top_k=top_k)
    kernels = Kernels(Target.of(jax.devices()[0]), moe="pallas")
    shapes = (tokens // 8, width), (width, experts), (experts, width, 2, hidden), (experts, hidden, width)
    (x_TD, *weights), (dy_TD,) = random_arrays(*shapes), random_arrays((tokens, width))
    # Each token comes 8 times, since the gradient of PyTorch's grouped matmul needs groups of a multiple of 16 bytes.
    x_TD = x_TD[np.random.default_rng(0).permutation(tokens) // 8]
    given = [x_TD, *(w * inputs**-0.5 for w, inputs in zip(weights, (width, width, hidden), strict=True))]

    def route(x_TD: Array, router_DE: Array) -> tuple[Array, Array]:
        logits_1TE = router.project(x_TD[None], router_DE)
        found = router.route(logits_1TE, jnp.ones((1, tokens), bool), None, config, training=True)
        return found.choices_BSK[0], found.gates_BSK[0]

    def forward(x_TD: Array, router_DE: Array, *weights: Array) -> Array:
        return mix_experts(x_TD, *route(x_TD, router_DE), Experts(*weights), "swiglu", Layout(), kernels)

    @jax.jit
    def ours(dy_TD: Array, *given: Array) -> list[Array]:
        y_TD, pullback = jax.vjp(forward, *given)
        return [y_TD, *pullback(dy_TD)]

    theirs = [to_torch(x).requires_grad_() for x in given]
    their_dy = to_torch(dy_TD)
    compiled = torch.compile(_torch_layer, disable=not kernels.target.gpu)

    def peer() -> list[Any]:
        y_TD = compiled(top_k, *theirs)
        return [y_TD.detach(), *torch.autograd.grad(y_TD, theirs, their_dy)]

    for found, wanted in zip(ours(dy_TD, *given), peer(), strict=True):
        require_near("the output or a gradient", found, wanted.float().cpu())
    sides = lambda: ours(dy_TD, *given), peer, functools.partial(jax.jit(route), *given[:2])
    seconds, peer_seconds, routing = median_seconds(*sides, calls=10, wait=wait)
    tflop = 18e-12 * tokens * top_k * width * hidden
    name = f"layer of {experts} experts of {hidden:,}, width {width:,}, top-{top_k}, {tokens:,} tokens"
    details = {"share of the router and top-k": routing / seconds}
    yield Row(name, "TFLOP/s", tflop / seconds, "PyTorch", tflop / peer_seconds, 1.3, details=details)
    yield Row(name, "TFLOP/s", tflop / seconds, "target", 500, 1)


def more_experts() -> Iterator[Row]:
    """On a CPU: whole steps of the same active work."""
    steps = []
    for experts in (32, 4):
        model = {"layers": 4, "width": 256, "vocab_size": 257, "moe": {"experts": experts, "width": 512}}
        config, batch = mock_run("tiny-moe", model=model, train={"seq_len": 256, "batch_size": 16})
        steps.append(Trainer(config, batches=itertools.repeat(batch)).step)
    many, few = median_seconds(*steps, calls=2)
    yield Row("step with 32 experts, top-2, 4,096 tokens", "s", many, "4 experts", few, 2, at_most=True)
