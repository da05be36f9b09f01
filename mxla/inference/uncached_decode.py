"""Generation without a KV cache, for models with an encoder or a custom block.

The decoder runs over the whole text again for each new token. `generator.py` calls this in place of the engine. A
custom block is a user's own module, which has no cache. Activations pass from block to block in a dictionary, the
carry: `hidden` is the decoder's residual stream, and `encoded` the encoder's output.

Array names end in their dimensions: B batch (always 1), S sequence, D width, W vocabulary.

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels. `check_vma=False` turns off `shard_map`'s check of which values differ between devices, since the
collectives are written by hand.
"""

import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.pallas import next_power_of_2
from jax.sharding import PartitionSpec

from mxla.config.families import part_of
from mxla.config.model import ModelConfig
from mxla.inference.adjustments import Adjustments, adjusted, counts_and_biases
from mxla.inference.requests import OutputDelta
from mxla.inference.running import RunningRequest
from mxla.inference.sampling import SamplingParams, sample_tokens
from mxla.kernels.target import Kernels
from mxla.models.family import ExtraInputs
from mxla.models.table import model_family
from mxla.runtime.blocks import Arrays, Context
from mxla.runtime.scanned_model import ScannedModel
from mxla.sharding.layout import AXES


def complete(
    running: RunningRequest,
    extra_inputs: ExtraInputs,
    config: ModelConfig,
    model: ScannedModel,
    kernels: Kernels,
    weights: Arrays,
) -> OutputDelta:
    """Generates tokens until the request finishes, and returns its whole output.

    `extra_inputs(tokens, padded_length)` returns the model's inputs besides the text, such as images or T5's encoder
    tokens. An encoder runs only once. RETRO's is the exception: its input depends on the text, so it runs for every
    token, as a part of the decoder.

    The new tokens are also appended to `running`. The request's `alternatives` and `scores_prompt` are ignored. If a
    log probability is not finite, nothing is raised, and the output ends with `finish="error"`.
    """
    # The model is a list of segments: the embedding, any encoder, the decoder's layers and the LM head.
    segment_names = [segment.modules[0].label for segment in model.segments]
    family = model_family(config)
    encoder_segments = []
    if not family.retrieves:  # Only RETRO retrieves.
        encoder_segments = [index for index, label in enumerate(segment_names) if part_of(label) == "encoder"]
    decoder_start = 1 + max(encoder_segments, default=0)  # Segment 0 is the embedding.
    head = segment_names.index("head")
    replicated = PartitionSpec()
    per_device = model.layout.spec(AXES)  # The encoder's output: each device may hold different image tiles.

    def forward(weights: Arrays, inputs: Arrays, start: int, stop: int, carry: Arrays | None = None) -> Arrays:
        """Runs the segments from `start` up to `stop` on the activations `carry`, and returns theirs by name."""
        # No key means no dropout. `unsplit` turns off sequence and context parallelism, so any length will do.
        context = Context(inputs, key=None, mode="predict", layout=model.layout.unsplit, kernels=kernels)
        carry, _ = model.forward(weights, context, part=slice(start, stop), carry=carry)
        return carry

    @jax.jit
    @jax.shard_map(mesh=model.mesh, in_specs=(model.specs, replicated), out_specs=per_device, check_vma=False)
    def encode(weights: Arrays, inputs: Arrays) -> Arrays:
        """Returns the encoder's output as the carry's `encoded`, or nothing if no encoder runs ahead of the decoder."""
        if not encoder_segments:
            return {}
        return {"encoded": forward(weights, inputs, start=0, stop=decoder_start)["encoded"]}

    @jax.jit
    @jax.shard_map(
        mesh=model.mesh,
        in_specs=(model.specs, per_device, replicated, replicated, replicated, replicated, replicated),
        out_specs=replicated,
        check_vma=False,
    )
    def step(
        weights: Arrays,
        encoded: Arrays,
        inputs: Arrays,
        count_B: Array,
        sampling_params: SamplingParams,
        adjustments: Adjustments,
        tables: tuple[Array, Array, Array],
    ) -> tuple[Array, Array]:
        """Samples the token that follows the first `count_B` tokens, and returns it with its log probability."""
        embedded = forward(weights, inputs, start=0, stop=1)
        hidden_BSD = forward(weights, inputs, start=decoder_start, stop=head, carry=embedded | encoded)["hidden"]
        last_position = {"hidden": hidden_BSD[:, count_B - 1]}
        logits_BW = forward(weights, inputs, start=head, stop=head + 1, carry=last_position)["logits"][:, 0]
        token_B, _ = sample_tokens(adjusted(logits_BW, adjustments, *tables, count_B), sampling_params, count_B)
        return token_B[0], jax.nn.log_softmax(logits_BW)[0, token_B[0]]

    deltas: list[OutputDelta] = []
    encoded = None
    while True:
        # This stands outside the model's mesh, because it may run RETRO's embedder, which has its own.
        inputs = _padded_inputs(running, extra_inputs, family.length_multiple)
        tables = (
            *counts_and_biases(running.request, running.tokens, config.vocabulary),
            running.next_mask(config.vocabulary),
        )
        row = len(running.tokens), running.sampling_params, running.adjustments, tables
        with jax.set_mesh(model.mesh), model.matmul_precision():
            if encoded is None:
                encoded = encode(weights, inputs)
            batch_of_one = jax.tree.map(lambda value: np.asarray(value)[None], row)
            token, logprob = jax.device_get(step(weights, encoded, inputs, *batch_of_one))
        if np.isfinite(logprob):
            deltas.append(running.append_token(int(token), float(logprob), alternatives=[]))
        else:
            deltas.append(OutputDelta.failed())
        if deltas[-1].finish:
            return OutputDelta.joined(deltas)


def _padded_inputs(running: RunningRequest, extra_inputs: ExtraInputs, length_multiple: int) -> dict[str, Any]:
    """Returns the model's inputs for the text so far, padded to one of a few lengths so that few shapes compile.

    The length is a power of two, and then rounded up to `length_multiple`. A short text is padded at once to 128, or to
    `running.end`, the most positions that the request can reach, if that is less.
    """
    count = len(running.tokens)
    length = max(next_power_of_2(count), min(running.end, 128))
    length = math.ceil(length / length_multiple) * length_multiple
    positions_BS = np.arange(length, dtype=np.int32)[None]
    return {
        "tokens": np.pad(np.array([running.tokens], np.int32), [(0, 0), (0, length - count)]),
        "positions": positions_BS,
        "padding": positions_BS >= count,
        **extra_inputs(running.tokens, length),
    }
