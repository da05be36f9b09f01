"""Makes a model's settings and its tokenizer agree: on the special tokens, their ids and the vocabulary's size.

This is the part of Megatron's `build_tokenizer` that adds BERT's and T5's tokens and sets the vocabulary size. The
model's family (decoder, BERT, T5, RETRO or vision-language) names the special tokens that it needs.
"""

from typing import Literal

from mxla.config import Config
from mxla.config.vocabulary import resolve_model_sizes
from mxla.data.tokenizers.special_tokens import with_tokens
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.models.table import model_family

type IfLarger = Literal["refuse", "grow", "keep"]


def with_special_tokens(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    """Returns the tokenizer with the special tokens that the model needs, appending those that it lacks.

    With `data.order=megatron`, BERT and T5 get the ones that Megatron adds, so that they have the same ids. A tokenizer
    of bare ids (`numbers:N`) cannot take new tokens, so it raises `InputError` if any is needed.
    """
    names = model_family(config.model).special_tokens(config, tokenizer)
    return with_tokens(tokenizer, names, len(config.data.added_tokens))


def resolve_with_tokenizer(config: Config, tokenizer: Tokenizer | None, *, if_larger: IfLarger = "refuse") -> Config:
    """Fills in the model's settings that default to the tokenizer's size, a special token's id or the sequence length.

    They are `vocab_size`, `max_positions`, T5's `encoder.start_token`, and `vision.image_token`. It also fills in
    `vision.grid`, and raises `InputError` for a sequence that is longer than a given `max_positions`.

    `tokenizer` has been through `with_special_tokens`, or is None if there is none. `if_larger` says what to do if it
    has more ids than `model.vocab_size`: refuse it, grow the vocabulary, or keep the vocabulary, which is necessary for
    running saved weights.
    """
    if tokenizer is None:
        return resolve_model_sizes(config, None)
    config = config.override(model_family(config.model).special_token_settings(tokenizer))
    size = None if if_larger == "keep" else tokenizer.size
    return resolve_model_sizes(config, size, grow=if_larger == "grow")
