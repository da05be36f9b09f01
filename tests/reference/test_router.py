"""Routing against Megatron Core: choices, weights, losses, gradients and the bias."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxla.config.moe import MoeConfig
from mxla.layers import router
from tests.reference.cases import folders, moe_settings, read

LOSSES = {"load_balancing_loss": "balance_loss", "seq_load_balancing_loss": "sequence_balance_loss", "z_loss": "z_loss"}


@pytest.mark.parametrize("folder", folders("router"), ids=lambda path: path.name)
def test_the_router_matches_megatron(folder):
    config, expected = MoeConfig(**moe_settings(read(folder / "case.json"))), read(folder / "expected.npz")

    def routed(logits, training=True):
        """Megatron's tokens are sequence-major."""
        logits = logits.swapaxes(0, 1)
        real = jnp.ones(logits.shape[:2], bool)
        found = router.route(logits, real, expected.get("expert_bias"), config, training=training)
        chosen = found.choices_BSK[..., None] == jnp.arange(config.experts)
        dense = (chosen * found.gates_BSK[..., None]).sum(2), chosen.any(2)
        auxiliary = sum(getattr(config, name) * loss for name, loss in found.losses.items())
        return *(x.swapaxes(0, 1).reshape(-1, config.experts) for x in dense), found.losses, auxiliary + 0.0

    @jax.jit
    def results(logits):
        probs, chosen, losses, _ = routed(logits)
        found = {"probs": probs, "routing_map": chosen, "tokens_per_expert": chosen.sum(0)}
        found |= {theirs: losses[ours] for theirs, ours in LOSSES.items() if ours in losses}
        found["grad_aux"] = jax.grad(lambda x: routed(x)[3])(logits)
        found["grad_total"] = jax.grad(lambda x: routed(x)[3] + (routed(x)[0] * expected["cotangent"]).sum())(logits)
        found["eval_probs"], found["eval_routing_map"] = routed(logits, training=False)[:2]
        if config.bias:
            found["updated_expert_bias"] = router.moved_bias(expected["expert_bias"], chosen.sum(0), config.bias_rate)
        return found

    found = results(expected["logits"])
    for name in expected.keys() - {"logits", "expert_bias", "cotangent", "sinkhorn"}:
        np.testing.assert_allclose(np.float32(found[name]), np.float32(expected[name]), rtol=0, atol=1e-5, err_msg=name)
