"""The loss of group relative policy optimization (Shao et al., 2024) and its variants, as in TRL's `GRPOTrainer`.

A row holds whole documents, each a prompt with a completion, which `loss_mask` marks. `training/rollouts` makes such
batches. Three policies meet here: the *sampler* drew the tokens, the *old* policy is the trainer's before the step's
first update, and the *reference* is the one that the run started from. B is rows and S sequence in array names.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxla.config import Config
from mxla.data.sampling.rows import Batch
from mxla.errors import InputError
from mxla.layers.moe import ROUTES
from mxla.layers.predictions import Predictions
from mxla.runtime.blocks import Arrays
from mxla.training.objectives.head import REFERENCE_LOGPROBS, HeadObjective, by_document, document_numbers

OLD_LOGPROBS = "old_logprobs"
_UNKNOWN = 1.0  # No log probability has this value. The trainer's own then takes its place.


class Grpo(HeadObjective):
    """PPO's clipped loss, with the batch's `advantages`.

    The batch may also have `sampler_logprobs`, `old_logprobs` and, for an MoE, the sampler's `routes`.
    """

    uses_dropout = False
    is_on_policy = True
    trains_on_labels = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        grpo = config.grpo
        self.temperature = grpo.temperature
        self.token_fields = {
            **self.token_fields,
            **dict.fromkeys(("advantages", "sampler_logprobs", OLD_LOGPROBS), np.float32),
        }
        self.row_fields = {ROUTES: np.int16} if routes_shape(config) else {}
        self.means = ("entropy", "sampler_gap", "capped_fraction")
        self.means += ("clipped_fraction",) * (grpo.iterations > 1) + ("kl",) * config.has_reference

    def blank_fields(self) -> Batch:
        return {"advantages": np.zeros((1, self._config.train.seq_len))}

    def fill_targets(self, batch: Batch) -> Batch:
        if "advantages" not in batch:
            raise InputError("A batch for GRPO needs `advantages`: at each token, that of its completion.")
        batch = super().fill_targets(batch)
        shape = batch["tokens"].shape
        defaults = dict.fromkeys(("sampler_logprobs", OLD_LOGPROBS), np.full(shape, _UNKNOWN))
        if by_token := routes_shape(self._config):
            defaults[ROUTES] = np.broadcast_to(np.int16(-1), shape + by_token)
        return defaults | batch

    def divisor(self, num_targets: Array) -> Array:
        grpo = self._config.grpo
        if grpo.loss == "dapo":
            return super().divisor(num_targets)
        return jnp.float32(self._config.train.batch_size * (grpo.max_new_tokens if grpo.loss == "dr_grpo" else 1))

    def has_nothing_to_learn(self, inputs: Arrays) -> Array | None:
        """Without advantages, momentum and auxiliary losses alone would move the weights."""
        has_kl = (inputs["loss_mask"] > 0).any() & self._config.has_reference
        return ~has_kl & (inputs["advantages"] * inputs["loss_mask"] == 0).all()

    def head_loss(self, predictions: Predictions, inputs: Arrays) -> tuple[Array, Arrays]:
        grpo = self._config.grpo
        mask_BS = inputs["loss_mask"]
        documents_BS = document_numbers(inputs)

        def of_completion(values_BS: Array | float) -> Array:
            """Gives each token the sum over its completion."""
            return jnp.take_along_axis(by_document(values_BS * mask_BS, documents_BS), documents_BS, axis=1)

        def given_or(name: str, default_BS: Array) -> Array:
            return jnp.where((inputs[name] == _UNKNOWN) | (mask_BS == 0), default_BS, inputs[name])

        logprobs_BS = predictions.logprobs(self.temperature)
        old_BS = given_or(OLD_LOGPROBS, lax.stop_gradient(logprobs_BS))
        lengths_BS = jnp.maximum(of_completion(1.0), 1)
        log_ratios_BS = logprobs_BS - old_BS
        ratios_BS = jnp.exp(of_completion(log_ratios_BS) / lengths_BS if grpo.ratio == "sequence" else log_ratios_BS)
        plain_BS = ratios_BS * inputs["advantages"]
        clipped_BS = ratios_BS.clip(1 - grpo.epsilon, 1 + (grpo.epsilon_high or grpo.epsilon)) * inputs["advantages"]
        is_clipped_BS = clipped_BS < plain_BS

        gaps_BS = old_BS - given_or("sampler_logprobs", old_BS)
        level, _, above_cap = grpo.correction.partition("_")
        weights_BS = jnp.exp({"sequence": of_completion(gaps_BS), "token": gaps_BS, "none": 0 * gaps_BS}[level])
        is_capped_BS = weights_BS > grpo.correction_cap
        weights_BS = jnp.where(is_capped_BS, 0 if above_cap == "mask" else grpo.correction_cap, weights_BS)
        losses_BS = -jnp.where(is_clipped_BS, clipped_BS, plain_BS) * weights_BS

        by_token = {
            "entropy": -logprobs_BS,  # The tokens were sampled, so this is an unbiased estimate.
            "sampler_gap": jnp.exp(jnp.abs(gaps_BS)),
            "capped_fraction": is_capped_BS,
            "clipped_fraction": is_clipped_BS,
        }
        if self._config.has_reference:
            # Schulman's k3 estimate. With the ratio, as in DeepSeek-V3.2, its gradient is unbiased too.
            away_BS = jnp.where(mask_BS > 0, inputs[REFERENCE_LOGPROBS] - logprobs_BS, 0)
            by_token["kl"] = (jnp.expm1(away_BS) - away_BS) * jnp.exp(log_ratios_BS)
            losses_BS += grpo.beta * by_token["kl"]
        by_token["loss_sum"] = losses_BS / lengths_BS if grpo.loss == "grpo" else losses_BS
        sums = {name: (by_token[name] * mask_BS).sum() for name in ("loss_sum", *self.means)}
        if grpo.iterations > 1:
            sums |= self.in_global_rows(old_BS, inputs)
        return sums["loss_sum"] * inputs["loss_factor"], sums


def routes_shape(config: Config) -> tuple[int, ...]:
    """Returns the MoE layers and the top k of one token's routes, or nothing for a dense model."""
    model = config.model
    layers = sum(names.count("moe") for names in model.block_names)
    return (layers, model.moe.top_k) if model.moe and layers else ()
