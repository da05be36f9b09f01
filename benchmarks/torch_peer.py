"""The decoder in plain PyTorch, as a careful user would train it on a GPU.

Each layer and the loss go through `torch.compile`, as in torchtitan, under bfloat16 autocast with
float32 weights. Attention is `scaled_dot_product_attention`, or FlexAttention for packed documents.
A CPU only rehearses: it traces the same graphs but generates no code, and FlexAttention's mask becomes a dense one.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import flex_attention

from mxla.config import Config
from mxla.layers.rotary import rotation

type Weights = dict[str, Tensor]
type Step = Callable[[], tuple[Tensor, Tensor]]


def to_torch(array: jax.Array) -> Tensor:
    """A copy on the same device. It is done on return, so that JAX may reuse the array's memory."""
    copy = torch.from_dlpack(jax.block_until_ready(array)).clone()
    wait(copy)
    return copy


def wait(result: Any) -> None:
    """Until both frameworks' work is done."""
    jax.block_until_ready(result)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def from_mxla(name: str, array: Any, groups: int) -> Tensor:
    """Linear weights become [out, in], with all queries, then all keys, then all values."""
    x = to_torch(array)
    if ".qkv." in name:
        x = x.reshape(-1, groups, *x.shape[-2:])
        x = torch.cat([part.flatten(1) for part in x.split([x.shape[2] - 2, 1, 1], dim=2)], dim=1)
    if name.startswith("layers") and ".norm." not in name:
        x = x.flatten(1).T if name.endswith("weight") else x.flatten()
    return x.contiguous()


def train_step(config: Config, weights: Weights, batch: Mapping[str, np.ndarray]) -> Step:
    """A step on this batch that returns its loss and gradient norm."""
    model = config.model
    micro = config.train.micro_batch_size or config.train.batch_size
    device = weights["embedding.tokens.weight"].device
    on_gpu = device.type == "cuda"
    compiled = functools.partial(
        torch.compile, fullgraph=True, dynamic=False, backend="inductor" if on_gpu else "aot_eager"
    )
    inputs = {name: torch.tensor(x).long().to(device).split(micro) for name, x in batch.items()}
    rotations = [
        [to_torch(table)[:, :, None] for table in rotation(part.cpu().numpy(), model.key_dim, model.rotary)]
        for part in inputs["positions"]
    ]

    def norm(x: Tensor, w: Weights, name: str) -> Tensor:
        if model.norm == "rms":
            return functional.rms_norm(x, x.shape[-1:], w[f"{name}.weight"].to(x.dtype), model.norm_epsilon)
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], model.norm_epsilon)

    def linear(x: Tensor, w: Weights, name: str) -> Tensor:
        return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

    @compiled
    def layer(x: Tensor, w: Weights, tables: list[Tensor], mask: Any) -> Tensor:
        qkv = linear(norm(x, w, "attention.norm"), w, "attention.qkv").unflatten(-1, (-1, model.key_dim))
        q, k, v = qkv.split([model.heads, model.num_kv_heads, model.num_kv_heads], dim=2)
        if model.positions == "rotary":
            q, k = rotate(q, *tables), rotate(k, *tables)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        grouped = model.num_kv_heads != model.heads
        if mask is None or not on_gpu:
            out = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
        else:
            out = flex_attention.flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)
        x = x + linear(out.transpose(1, 2).flatten(2), w, "attention.out")
        up = linear(norm(x, w, "mlp.norm"), w, "mlp.up")
        gate, value = up.chunk(2, dim=-1)
        hidden = functional.silu(gate) * value if model.gated else functional.gelu(up, approximate="tanh")
        return x + linear(hidden, w, "mlp.down")

    @compiled
    def loss_of(x: Tensor, w: Weights, labels: Tensor) -> Tensor:
        # As in nanoGPT, the rows that align the vocabulary stay in the softmax: 0.1% of GPT-2's.
        logits = linear(norm(x, w, "head.norm"), w, "embedding.tokens")
        return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    def block_mask(documents: Tensor) -> Any:
        def visible(row: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (query >= key) & (documents[row, query] == documents[row, key])

        create = flex_attention.create_block_mask if on_gpu else flex_attention.create_mask
        return create(visible, len(documents), None, *[documents.shape[1]] * 2, device=device)

    masks = [block_mask(part) for part in inputs.get("documents", ())] or [None] * len(rotations)
    layers = [
        {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}
        for prefix in (f"layers.{index}." for index in range(model.layers))
    ]
    ends = {name: x for name, x in weights.items() if not name.startswith("layers.")}
    optimizer = adamw(config, [x.requires_grad_() for x in weights.values()])

    def step() -> tuple[Tensor, Tensor]:
        total = torch.zeros((), device=device)
        for index, tokens in enumerate(inputs["tokens"]):
            with torch.autocast(device.type, torch.bfloat16):
                x = functional.embedding(tokens, ends["embedding.tokens.weight"])
                if model.positions == "learned":
                    x = x + ends["embedding.positions"][: tokens.shape[1]]
                x = x.bfloat16()
                for w in layers:
                    x = layer(x, w, rotations[index], masks[index])
                loss = loss_of(x, ends, inputs["labels"][index]) / len(masks)
            loss.backward()
            total += loss.detach()
        return total, update(config, optimizer)

    return step


def adamw(config: Config, parameters: list[Tensor]) -> torch.optim.Optimizer:
    settings = config.optimizer
    groups = [
        {"params": [x for x in parameters if x.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [x for x in parameters if x.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, settings.lr, (settings.beta1, settings.beta2), settings.epsilon, fused=True)


def update(config: Config, optimizer: torch.optim.Optimizer) -> Tensor:
    """Clips, steps, and returns the gradient's norm."""
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(parameters, config.optimizer.clip_norm)
    optimizer.step()
    optimizer.zero_grad()
    return norm
