"""Generation with an encoder or a user's block. It keeps no cache: the decoder reads all the text for each token."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import next_power_of_2
from jax.sharding import PartitionSpec

from mxla.config.families import part_of
from mxla.config.model import ModelConfig
from mxla.inference.engine import RunningRequest
from mxla.inference.requests import OutputDelta, Token
from mxla.inference.sampling import Draws, draw, penalized
from mxla.kernels.target import Kernels
from mxla.runtime.blocks import Arrays, Context
from mxla.runtime.scanned_model import ScannedModel
from mxla.sharding.layout import AXES

type Given = Callable[[list[int], int], Mapping[str, np.ndarray]]  # The family's inputs, by text and padded length.


def complete(
    job: RunningRequest, given: Given, config: ModelConfig, network: ScannedModel, kernels: Kernels, weights: Arrays
) -> OutputDelta:
    """The encoder runs once, but for RETRO's, which depends on the text."""
    labels = [segment.members[0].label for segment in network.segments]
    of_encoder = [n for n, label in enumerate(labels) if part_of(label) == "encoder" and not config.retro]
    after = 1 + max(of_encoder, default=0)
    head, everywhere = labels.index("head"), PartitionSpec()
    shards = network.layout.spec(AXES)  # Each device may hold other tiles.

    def run(weights: Arrays, inputs: Arrays, start: int, stop: int, carry: Arrays | None = None) -> Arrays:
        context = Context(inputs, None, "predict", network.layout.unsplit, kernels)
        return network.forward(weights, context, part=slice(start, stop), carry=carry)[0]

    @jax.jit
    @jax.shard_map(mesh=network.mesh, in_specs=(network.specs, everywhere), out_specs=shards, check_vma=False)
    def encode(weights: Arrays, inputs: Arrays) -> Arrays:
        return {"encoded": run(weights, inputs, 0, after)["encoded"]} if of_encoder else {}

    @jax.jit
    @jax.shard_map(
        mesh=network.mesh, in_specs=(network.specs, shards, *[everywhere] * 3), out_specs=everywhere, check_vma=False
    )
    def step(weights: Arrays, encoded: Arrays, inputs: Arrays, count_B: Array, draws: Draws) -> tuple[Array, Array]:
        hidden_BSD = run(weights, inputs, after, head, run(weights, inputs, 0, 1) | encoded)["hidden"]
        logits_BW = run(weights, inputs, head, head + 1, {"hidden": hidden_BSD[:, count_B - 1]})["logits"][:, 0]
        fed_BS = jnp.where(inputs["padding"], logits_BW.shape[1], inputs["tokens"])
        seen_BW = jnp.zeros(logits_BW.shape, bool).at[0, fed_BS[0]].set(True, mode="drop")
        token_B = draw(penalized(logits_BW, seen_BW, draws.penalty_B), draws, count_B)
        return token_B[0], jax.nn.log_softmax(logits_BW)[0, token_B[0]]

    def inputs() -> dict[str, Any]:
        count, unit = len(job.tokens), config.retro.chunk if config.retro else 1
        length = -(-max(next_power_of_2(count), min(job.end, 128)) // unit) * unit  # Few shapes are compiled.
        places = np.arange(length, dtype=np.int32)[None]
        own = {"tokens": np.pad(np.array([job.tokens], np.int32), [(0, 0), (0, length - count)]), "positions": places}
        return own | {"padding": places >= count, **given(job.tokens, length)}

    pieces, draws = list[OutputDelta](), jax.tree.map(lambda x: np.asarray(x)[None], job.draws)
    encoded = None
    while not (pieces and pieces[-1].finish):
        own = inputs()  # It may run the embedder, on a mesh of its own.
        with jax.set_mesh(network.mesh), network.matmul_precision():
            encoded = encode(weights, own) if encoded is None else encoded
            token, logprob = jax.device_get(step(weights, encoded, own, np.array([len(job.tokens)]), draws))
        sound = np.isfinite(logprob)
        pieces.append(
            job.extended(Token(int(token), float(logprob), [])) if sound else OutputDelta("", [], [], "error")
        )
    return OutputDelta.joined(pieces)
