"""T5's entry in the table of families: its encoder's inputs, its sentinels, and how a prompt reaches its encoder."""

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
    token_inputs = ("encoder_tokens",)
    evaluation_settings = ("train.seed",)  # It decides which tokens are masked.

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        assert model.encoder is not None
        self._encoder = model.encoder

    def architecture(self, layout: "Layout") -> "Architecture":
        from mxla.models.t5.architecture import t5

        return t5(self.model, layout)

    def input_specs(self, length: int) -> dict[str, InputSpec]:
        shape = (self._encoder.seq_len,)
        return {
            "encoder_tokens": InputSpec(shape, required=True, free_dimension=1),
            "encoder_padding": InputSpec(shape),
        }

    def extra_inputs(self, batch: Mapping[str, Any], *, fixed: bool) -> dict[str, Any]:
        """The encoder's padding must have the shape of its tokens, whatever their length."""
        specs = self.input_specs(batch["tokens"].shape[1])
        tokens_BS = take_input(batch, "encoder_tokens", specs["encoder_tokens"], fixed=fixed)
        padding_BS = take_input(batch, "encoder_padding", InputSpec(tokens_BS.shape[1:]), fixed=fixed)
        return {"encoder_tokens": tokens_BS, "encoder_padding": padding_BS}

    def check_values(self, inputs: Mapping[str, np.ndarray]) -> None:
        super().check_values(inputs)
        positions = self.model.max_positions
        if "encoder_tokens" in inputs and positions:
            count = inputs["encoder_tokens"].shape[1]
            if count > positions:
                raise InputError(f"The encoder is given {count:,} tokens, but has only {positions:,} positions.")
        check_padding(inputs, "encoder_padding")

    def special_tokens(self, config: Config, tokenizer: Tokenizer) -> list[str]:
        """T5 needs a token that starts its decoder, and sentinels that stand for the masked spans."""
        names = megatron_special_tokens(config)
        start = self._encoder.start_token
        lacks_start = id_of(tokenizer, "<pad>") is None if start is None else start >= tokenizer.size
        if lacks_start:
            names.append(START)
        if not sentinels(tokenizer):
            names += [f"<extra_id_{n}>" for n in range(config.data.masking.sentinels)]
        return names

    def special_token_settings(self, tokenizer: Tokenizer) -> dict[str, int | None]:
        if self._encoder.start_token is not None:
            return {}
        return {"model.encoder.start_token": id_of(tokenizer, START, "<pad>")}

    def config_warnings(self, config: Config, *, reads_plain_text: bool) -> Iterator[str]:
        needed = 1.25 * config.data.masking.probability * self._encoder.seq_len  # The spans and their sentinels.
        if reads_plain_text and config.train.seq_len < needed:
            yield "train.seq_len is too short for T5's masked spans, so the last ones stay unmasked"

    def require_chat(self) -> None:
        raise InputError("T5 has no conversations: leave out --chat.")

    def condition_on(self, prompt: Prompt, config: Config, tokenizer: Tokenizer) -> tuple[list[int], ExtraInputs]:
        """The encoder reads the prompt, which under `data.order=native` is closed by an end token."""
        ids = prompt.ids
        end_token = target_end(tokenizer)
        if config.data.order == "native" and ids[-1] != end_token:
            ids = [*ids, end_token]
        tokens_BS = np.array([ids], np.int32)
        inputs = {"encoder_tokens": tokens_BS, "encoder_padding": np.zeros_like(tokens_BS)}
        self.check_values(inputs)
        return [self._encoder.start_token or 0], lambda tokens, length: inputs

    def visible_special_tokens(self, tokenizer: Tokenizer) -> Sequence[int]:
        """T5's output names each span that it fills by that span's sentinel."""
        return sentinels(tokenizer)

    def stop_tokens(self, tokenizer: Tokenizer, *, chats: bool) -> list[int]:
        return [target_end(tokenizer)]

    def changed_tokenizer_files(self, files: dict[str, Any], tokenizer: Tokenizer, config: Config) -> dict[str, Any]:
        """Makes the tokenizer close a text with the end token, unless the model was trained in Megatron's order."""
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
