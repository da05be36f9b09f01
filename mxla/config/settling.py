"""The sizes that only the tokenizer can tell."""

from mxla.config.root import Config
from mxla.errors import InputError


def resolve_vocabulary(config: Config, vocabulary: int, *, grow: bool = False) -> Config:
    """Fills in the model's sizes that default to the tokenizer's or to the sequence length."""
    model, length = config.model, config.train.seq_len
    if (model.vocab_size or vocabulary) < vocabulary and not grow:
        raise InputError(
            f"The tokenizer gives ids up to {vocabulary - 1}, outside model.vocab_size={model.vocab_size}. "
            f"Set model.vocab_size={vocabulary}, or use the model's own tokenizer."
        )
    lengths = {"train.seq_len": length}
    lengths |= {"model.encoder.seq_len": model.encoder.seq_len} if model.encoder else {}
    lengths |= {"2 x model.retro.chunk": 2 * model.retro.chunk} if model.retro else {}
    name, length = max(lengths.items(), key=lambda item: item[1])
    if (model.max_positions or length) < length:
        raise InputError(f"{name}={length} exceeds model.max_positions={model.max_positions}: change one.")
    positions = (model.max_positions or length) if model.positions == "learned" else None
    settled = {"model.vocab_size": max(model.vocab_size or 0, vocabulary), "model.max_positions": positions}
    if vision := model.vision:
        settled["model.vision.grid"] = vision.grid or vision.side
    return config.override(settled)
