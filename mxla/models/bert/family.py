"""BERT's entry in the table of families: its token types, its sentence-order targets and its special tokens.

A family is a kind of model. Its class tells training, evaluation and export all that differs from a GPT decoder. The
sentence-order head is Megatron's binary head. Its targets are *row targets*: one per sample, and not one per token.

`samples.py` makes the batch's fields, and the blocks in `architecture.py` read the inputs, by the names that are given
here: `token_types`, `swapped` and so on.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.data.sampling.rows import Batch
from mxla.data.tokenizers.export import PostProcessor, named_token, with_post_processor
from mxla.data.tokenizers.special_tokens import BERT_TOKENS, id_of
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.models.bert.samples import BertSampleBuilder
from mxla.models.family import InputSpec, ModelFamily, check_ids, check_padding
from mxla.models.masking.samples import megatron_special_tokens

if TYPE_CHECKING:
    from mxla.runtime.blocks import Architecture
    from mxla.sharding.layout import Layout


class Bert(ModelFamily):
    """A bidirectional encoder that predicts masked tokens, and whether a sample's two segments were swapped."""

    samples = BertSampleBuilder
    causal = False
    evaluation_settings = ("train.seed",)  # `mxla eval` accepts this too, since it decides which tokens are masked.

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        assert model.bert is not None
        self._bert = model.bert

    def architecture(self, layout: "Layout") -> "Architecture":
        """Returns BERT's blocks. They are imported only here, so that the rest of the class works without Flax."""
        from mxla.models.bert.architecture import bert

        return bert(self.model, layout)

    def input_specs(self, length: int) -> dict[str, InputSpec]:
        """Returns the shape of one sample of each input beside `tokens`, for sequences of `length` tokens."""
        return {"token_types": InputSpec((length,))}

    def check_values(self, inputs: Mapping[str, np.ndarray]) -> None:
        """Refuses ids and token types that are out of range, and padding between a sample's real tokens."""
        super().check_values(inputs)
        # A model without token types allows only type 0. A limit of 0 would allow any.
        check_ids(inputs, "token_types", setting="model.bert.token_types", limit=max(self._bert.token_types, 1))
        check_padding(inputs, "padding")

    def special_tokens(self, config: Config, tokenizer: Tokenizer) -> list[str]:
        """Names the special tokens that BERT needs. Those that the tokenizer lacks are added in this order."""
        return [*BERT_TOKENS, *megatron_special_tokens(config)]

    @property
    def row_targets(self) -> tuple[str, ...]:
        """The batch's fields with one value per sample: the label `swapped`, and its loss mask `order_mask`."""
        return ("swapped", "order_mask") if self._bert.sentence_order else ()

    @property
    def row_loss_masks(self) -> dict[str, str]:
        """Maps the model input that weights the sentence-order loss to the batch's field that masks it."""
        return {"order_weights": "order_mask"} if self._bert.sentence_order else {}

    def fill_row_targets(self, batch: Batch) -> Batch:
        """Returns the fields of `row_targets`, checked and with their defaults.

        By default the sentence order counts in every row if the batch has `swapped`, and else in none.
        """
        rows = len(batch["tokens"])
        defaults = {"swapped": False, "order_mask": "swapped" in batch}
        targets = {}
        for name in self.row_targets:
            flags_B = batch.get(name, np.full(rows, defaults[name]))
            if flags_B.shape != (rows,) or not np.isin(flags_B, (0, 1)).all():
                raise InputError(f"The batch's {name} must be 0 or 1 for each of its {rows} rows.")
            targets[name] = flags_B.astype(np.int32)
        return targets

    def require_generation(self) -> None:
        """Always raises an `InputError`, since BERT cannot generate text."""
        raise InputError("BERT fills gaps, and writes no text: call it through mxla.load_model, or use mxla eval.")

    def changed_tokenizer_files(self, files: dict[str, Any], tokenizer: Tokenizer, config: Config) -> dict[str, Any]:
        """Returns those of an exported tokenizer's `files` that must change for BERT, with their new contents.

        They make it encode a text as `[CLS] A [SEP]`, and a pair as `[CLS] A [SEP] B [SEP]`.
        """
        # The text and the id of each special token, by its role, such as "cls_token".
        special = {role: named_token(tokenizer, id_of(tokenizer, role)) for role in BERT_TOKENS}
        # The padding token is the first of these three that the tokenizer has.
        special["pad_token"] = named_token(tokenizer, id_of(tokenizer, "pad_token", "[PAD]", tokenizer.end_token))
        cls, _ = special["cls_token"]
        sep, _ = special["sep_token"]
        processor = PostProcessor(
            special,
            single=[cls, "$A", sep],
            pair=[cls, "$A", sep, "$B:1", f"{sep}:1"],  # `:1` gives the token type 1.
            input_names=["input_ids", "token_type_ids", "attention_mask"],
        )
        return with_post_processor(files, processor)
