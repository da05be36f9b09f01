"""The Pallas kernels by the names that tuned tables use, each with the parameters that `make gpu-tune` tries.

A candidate holds what it changes from the defaults in the kernel's source. All pass the three gates.
"""

import itertools
from typing import Any


def _grid(**values: tuple[Any, ...]) -> list[dict[str, Any]]:
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


_ORDERS = ("early", "late", "serial")
_A = _grid(streamed=(64, 128), stages=(2, 3, 4), held_stages=(1, 2))
_K = _grid(streamed=(64, 128), stages=(2, 3, 4), held_stages=(1, 2), order=_ORDERS)
_M = _grid(stages=(2, 3, 4, 5), depth=(64, 128))

SWEEPS: dict[str, list[dict[str, Any]]] = {
    "attention_forward/64x64": _A,
    "attention_key_gradients/64x64": _K,
    "attention_query_gradients/64x64": _A,
    "attention_forward/128x128": _A,
    "attention_fused_gradients/128x128": _grid(stages=(2, 3), order=_ORDERS, lag=(0, 1)),
    "moe_gather_sum": [],
    "moe_up_projection": _M,
    "moe_product": _M,
    "moe_hidden_gradients": _M,
    "moe_weight_gradients": _M,
    "mamba_states": _grid(stages=(2, 4, 6)),
    "mamba_outputs": _grid(stages=(2, 4)),
    "mamba_query_gradients": _grid(stages=(3,)),
    "fp8_product/256": _grid(stages=(2, 4)),
    "fp8_product/128": _grid(stages=(3, 5, 6)),
    "paged_attention/64x64": _grid(stages=(2, 3, 6)),
    "paged_attention/128x128": _grid(stages=(3, 4)),
    "attention_key_gradients/128x128": _grid(stages=(2, 3, 4), order=_ORDERS),
    "attention_query_gradients/128x128": _A,
    "attention_forward/192x128": _A,
    "attention_key_gradients/192x128": _grid(stages=(3,)),
    "attention_query_gradients/192x128": _grid(stages=(2, 3), held_stages=(1, 2)),
    "paged_attention/576": [],
}
