"""Fills in the model sizes that depend on the tokenizer or on the sequence length."""

from mxla.config.root import Config
from mxla.errors import InputError


def resolve_model_sizes(config: Config, tokenizer_size: int | None, *, grow: bool = False) -> Config:
    """Fills in `model.vocab_size`, `model.max_positions` and `model.vision.grid`, where they are left to default.

    `tokenizer_size` is None if there is no tokenizer. `model.vocab_size` then stays as it is, or becomes 1 if unset.
    A tokenizer that is larger than `model.vocab_size` is refused, unless the embedding may `grow` to fit it.
    With learned positions, `model.max_positions` defaults to the longest sequence of the decoder or a text encoder,
    and a smaller value is refused. Both refusals are an `InputError`.
    """
    model = config.model
    needed = 1 if tokenizer_size is None else tokenizer_size
    if model.vocab_size and model.vocab_size < needed and not grow:
        raise InputError(
            f"The tokenizer gives ids up to {needed - 1}, outside model.vocab_size={model.vocab_size}. "
            f"Set model.vocab_size={needed}, or use the model's own tokenizer."
        )
    sizes = {"model.vocab_size": max(model.vocab_size or 0, needed), "model.max_positions": _max_positions(config)}
    if vision := model.vision:
        # The ViT's learned positions form a square grid. By default its side is the number of patches along a tile.
        sizes["model.vision.grid"] = vision.grid or vision.patches_per_side
    return config.override(sizes)


def _max_positions(config: Config) -> int | None:
    """Returns the number of learned position embeddings, or None. Refuses a sequence that is longer than that."""
    model = config.model
    lengths = {"train.seq_len": config.train.seq_len}
    if model.encoder:
        lengths["model.encoder.seq_len"] = model.encoder.seq_len
    if model.retro:
        # RETRO's encoder reads each retrieved chunk of text together with the chunk that follows it.
        lengths["2 x model.retro.chunk"] = 2 * model.retro.chunk
    name, longest = max(lengths.items(), key=lambda item: item[1])
    if model.max_positions and model.max_positions < longest:
        raise InputError(f"{name}={longest} exceeds model.max_positions={model.max_positions}: change one.")
    if model.positions != "learned":
        return None
    return model.max_positions or longest
