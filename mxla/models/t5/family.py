"""What training, evaluation, generation and export need to know about T5, as a subclass of `ModelFamily`.

Megatron's counterpart is `pretrain_t5.py`. `tokens` and `train.seq_len` are the decoder's, and `encoder_tokens` and
`model.encoder.seq_len` the encoder's. *Sentinels* are the tokens `<extra_id_N>` that stand for the masked spans.
`data.order` says how the samples are made: in mxla's own way (`native`), or exactly as by Megatron (`megatron`).

Array names end in their dimensions: B batch and S sequence.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.data.tokenizers.export import PostProcessor, named_token, with_post_processor
from mxla.data.tokenizers.special_tokens import START, id_of, target_end
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.models.family import ExtraInputs, InputSpec, ModelFamily, Prompt, check_padding, take_input
from mxla.models.masking.samples import megatron_special_tokens
from mxla.models.t5.samples import T5SampleBuilder, sentinels

if TYPE_CHECKING:
    from mxla.runtime.blocks import Architecture
    from mxla.sharding.layout import Layout


class T5(ModelFamily):
    """An encoder that reads `encoder_tokens`, and a decoder that writes the masked spans or a completion."""

    samples = T5SampleBuilder
    prompt_has_start_token = False  # The prompt goes to the encoder.
    token_inputs = ("encoder_tokens",)  # Its ids are checked against the vocabulary.
    evaluation_settings = ("train.seed",)  # `mxla eval` accepts the seed, which decides which tokens are masked.

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        assert model.encoder is not None
        self._encoder = model.encoder

    def architecture(self, layout: "Layout") -> "Architecture":
        """Returns T5's blocks. The layers are imported here, so that the rest of the class works without Flax."""
        from mxla.models.t5.architecture import t5

        return t5(self.model, layout)

    def input_specs(self, length: int) -> dict[str, InputSpec]:
        """Describes one row of each encoder input. The decoder's `length` plays no part.

        `free_dimension=1` lets the encoder's input have any length outside training.
        """
        shape = (self._encoder.seq_len,)
        return {
            "encoder_tokens": InputSpec(shape, required=True, free_dimension=1),
            "encoder_padding": InputSpec(shape),
        }

    def extra_inputs(self, batch: Mapping[str, Any], *, training_shapes: bool) -> dict[str, Any]:
        """Picks the encoder's tokens and padding mask from a batch, and checks their shapes.

        With `training_shapes`, the tokens must have the length of training. The padding must have their shape, and
        defaults to none.
        """
        specs = self.input_specs(batch["tokens"].shape[1])
        tokens_BS = take_input(batch, "encoder_tokens", specs["encoder_tokens"], training_shapes=training_shapes)
        padding_BS = take_input(
            batch, "encoder_padding", InputSpec(tokens_BS.shape[1:]), training_shapes=training_shapes
        )
        return {"encoder_tokens": tokens_BS, "encoder_padding": padding_BS}

    def check_values(self, inputs: Mapping[str, np.ndarray]) -> None:
        """Refuses ids out of range, more encoder tokens than learned positions, and padding between encoder tokens."""
        super().check_values(inputs)
        positions = self.model.max_positions
        if "encoder_tokens" in inputs and positions:
            count = inputs["encoder_tokens"].shape[1]
            if count > positions:
                raise InputError(f"The encoder is given {count:,} tokens, but has only {positions:,} positions.")
        check_padding(inputs, "encoder_padding")

    def special_tokens(self, config: Config, tokenizer: Tokenizer) -> list[str]:
        """Names the special tokens that T5 needs, so that those the tokenizer lacks are added to it.

        They are the sentinels, a token that starts the decoder and, under `data.order=megatron`, `[BOS]` and `[EOS]`.
        """
        names = megatron_special_tokens(config)
        start = self._encoder.start_token
        lacks_start = id_of(tokenizer, "<pad>") is None if start is None else start >= tokenizer.size
        if lacks_start:
            names.append(START)
        if not sentinels(tokenizer):
            names += [f"<extra_id_{n}>" for n in range(config.data.masking.sentinels)]
        return names

    def special_token_settings(self, tokenizer: Tokenizer) -> dict[str, int | None]:
        """Returns the default of `model.encoder.start_token`, the decoder's first token, if that is not set."""
        if self._encoder.start_token is not None:
            return {}
        return {"model.encoder.start_token": id_of(tokenizer, START, "<pad>")}

    def config_warnings(self, config: Config, *, reads_plain_text: bool) -> Iterator[str]:
        """Yields a warning if the decoder's sequence is too short for the spans that are masked in plain text."""
        needed = 1.25 * config.data.masking.probability * self._encoder.seq_len  # The spans and their sentinels.
        if reads_plain_text and config.train.seq_len < needed:
            yield "train.seq_len is too short for T5's masked spans, so the last ones stay unmasked"

    def require_chat(self) -> None:
        """Always raises an `InputError`, since T5 cannot take a prompt as a turn of a conversation."""
        raise InputError("T5 has no conversations: leave out --chat.")

    def condition_on(self, prompt: Prompt, config: Config, tokenizer: Tokenizer) -> tuple[list[int], ExtraInputs]:
        """Returns the decoder's first token, and a function that gives the encoder's inputs at each generation step.

        The encoder reads the prompt, which under `data.order=native` is closed by an end token, as in training. A
        prompt with more tokens than there are learned positions raises `InputError`.
        """
        ids = prompt.ids
        end_token = target_end(tokenizer)
        if config.data.order == "native" and ids[-1] != end_token:
            ids = [*ids, end_token]
        tokens_BS = np.array([ids], np.int32)
        inputs = {"encoder_tokens": tokens_BS, "encoder_padding": np.zeros_like(tokens_BS)}
        self.check_values(inputs)
        return [self._encoder.start_token or 0], lambda tokens, length: inputs

    def visible_special_tokens(self, tokenizer: Tokenizer) -> Sequence[int]:
        """Returns the sentinels, which generated text shows, since each says which span the following tokens fill."""
        return sentinels(tokenizer)

    def stop_tokens(self, tokenizer: Tokenizer, *, chats: bool) -> list[int]:
        """Returns the token that ends T5's targets. T5 has no conversations, so `chats` plays no part."""
        return [target_end(tokenizer)]

    def changed_tokenizer_files(self, files: dict[str, Any], tokenizer: Tokenizer, config: Config) -> dict[str, Any]:
        """Returns the exported tokenizer's files that must change for it to encode text as training did.

        Under `data.order=native`, that closes each text with the end token. In the Hugging Face templates, `$A` and
        `$B` stand for the texts.
        """
        end_text, end_id = named_token(tokenizer, target_end(tokenizer))
        ending = [end_text] if config.data.order == "native" else []
        processor = PostProcessor(
            {"eos_token": (end_text, end_id), "pad_token": named_token(tokenizer, self._encoder.start_token or 0)},
            single=["$A", *ending],
            pair=["$A", *ending, "$B", *ending],
            input_names=["input_ids", "attention_mask"],
            class_settings={"tokenizer_class": "PreTrainedTokenizerFast", "add_eos_token": bool(ending)},
        )
        return with_post_processor(files, processor)
