"""What a run reads and writes."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from mxla.config.section import Count, Fraction, Natural, Number, OneOrMany, Positive, Section
from mxla.config.training import Steps


def _as_split(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip("[]'\" ")
    number = r"(\d+\.?\d*|\.\d+)"
    if not re.fullmatch(rf"{number}(\s*[,/ ]\s*{number}){{0,2}}", text) or not float(re.findall(number, text)[0]):
        raise ValueError(f"{text!r} is no split: give the shares of training, validation and test, such as 969,30,1")
    return text


class MaskingConfig(Section):
    probability: Positive = Field(default=0.15, lt=1)
    """Share of a sample's tokens that BERT and T5 are to fill in."""
    short_probability: Fraction = 0.1
    """Share of the samples that are cut to a random length."""
    longest_span: Count | None = Field(default=None, le=512)
    """Most words in a masked span. Default: 3 for BERT, 10 for T5."""
    whole_words: bool = True
    """A WordPiece that begins with `##` is masked with the one before it."""
    sentinels: Count = Field(default=100, le=10_000)
    """T5: how many tokens `<extra_id_0>`, ... a tokenizer gets that has none."""


class DataConfig(Section):
    paths: Annotated[tuple[str, ...], OneOrMany] = ()
    """The sources: files, folders, globs, fsspec addresses, prefixes of token files, `demo` or `mock`."""
    weights: Annotated[tuple[Positive, ...], OneOrMany] = ()
    """Each source's share of the samples. Default: in proportion to its size."""
    validation_paths: Annotated[tuple[str, ...], OneOrMany] = ()
    """The sources of validation. Default: each source's validation split, or else its end."""
    validation_weights: Annotated[tuple[Positive, ...], OneOrMany] = ()
    """Their shares."""
    validation_fraction: Fraction = 0.02
    """Share of each source that is held out."""
    split: Annotated[str, BeforeValidator(_as_split)] | None = None
    """In its place, Megatron's shares of the sequences for training, validation and test, such as `969,30,1`."""
    order: Literal["native", "megatron"] = "native"
    """The order of the samples."""
    samples: Count | None = None
    """`megatron`: the training samples that are asked for, which decides the shuffle. Default: the run's."""
    packing: bool = True
    """Fill each sequence with several documents. Otherwise it holds one, and padding."""
    pack_tokens: Count | None = None
    """Examples share a row up to so many tokens. Default: `train.seq_len`, or less for a small fine-tune."""
    isolate_documents: bool = True
    """Attention starts afresh at each document of a packed sequence."""
    reset_positions: bool | None = None
    """So do positions. Default: as `isolate_documents`."""
    mask_end_loss: bool = False
    """In packed text, do not train on the token that follows a document's end (Megatron's `--eod-mask-loss`)."""
    tokenizer: str = "bytes"
    """`bytes`, a Hub name, a folder, a tokenizer's file, or `numbers:N` (N ids; the last ends a document)."""
    end_token: str | None = None
    """Token that ends a document. Default: the tokenizer's `eos_token`."""
    added_tokens: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], OneOrMany] = ()
    """Texts that become one new token each. With `--from`, the embedding grows."""
    chat_template: str | None = None
    """A Jinja file, or `plain`. Default: the tokenizer's."""
    token_pattern: str | None = None
    """How a tiktoken file splits text: `gpt2`, `cl100k`, `o200k`, `qwen` or a regular expression."""
    text_key: str | None = None
    """Key or column of the text. Default: a conversation where there is one, else `text`."""
    text_unit: Literal["file", "paragraph", "line"] = "file"
    """What a document is in a text file."""
    quoted_fields: bool = True
    """In CSV and TSV, a field may stand in quotes. Otherwise a quote is text."""
    add_start: bool = True
    """Begin each document with the tokenizer's start token, if it adds one by itself."""
    add_end: bool = True
    """End each document with the end token."""
    skip_bad_lines: bool = False
    """Count a line that cannot be read and go on, instead of stopping."""
    image_folder: str | None = None
    """Where the relative paths of images start. Default: the folder of the file that names them."""
    keep_positions: bool = True
    """With `--from` a run, go on after the samples that it has taken from each source that the two share."""
    overlong: Literal["refuse", "drop", "truncate"] = "refuse"
    """What becomes of an example that is longer than `train.seq_len`."""
    reader_version: Annotated[int, Field(ge=1, le=2), Number] = 2
    """The rules by which files become tokens. A run keeps those that it began with: 1 is mxla 0.1's."""
    masking: MaskingConfig = MaskingConfig()

    @property
    def split_shares(self) -> tuple[float, ...]:
        return tuple(map(float, re.findall(r"[\d.]+", self.split or "")))

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        for kind in ("", "validation_"):
            paths, weights = getattr(self, f"{kind}paths"), getattr(self, f"{kind}weights")
            if weights and len(weights) != len(paths):
                raise ValueError(f"there are {len(weights)} {kind}weights for {len(paths)} {kind}paths: give one each")
        self._only_with(not self.validation_paths, "an empty validation_paths", "validation_fraction", "split")
        self._only_with(self.split is None, "split=null", "validation_fraction")
        self._only_with(self.order == "megatron", "order=megatron", "samples")
        self._only_with(self.order == "native", "order=native", "packing")
        return self._only_with(self.packing, "packing=true", "mask_end_loss", "pack_tokens")


class CheckpointConfig(Section):
    every: Natural = 1000
    """Steps between checkpoints. The last step and the start of a WSD decay are always saved, and with 0 only those."""
    keep: Count = 3
    """Latest checkpoints that are kept, besides milestones and those that cannot be made again."""
    keep_every: Count | None = None
    """Multiples of this step are milestones: they are saved, and never removed."""
    folder: str | None = Field(default=None, min_length=1)
    """A folder or an address (`gs://`, `s3://`) for this run alone. Default: `checkpoints` in the run folder."""
    resume_step: Count | None = None
    """Go back to this checkpoint, once. Later ones are moved aside."""
    start_from: str | None = None
    """The saved model whose weights a new run starts from (`--from`)."""
    vision_from: str | None = None
    """A CLIP, SigLIP or RADIO model from Hugging Face, whose ViT and `model.vision` a new run starts from."""
    take_over: Literal["weights", "position", "optimizer"] = "weights"
    """From a checkpoint, `position` also takes the step and the samples, and `optimizer` Adam's state too."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        self._only_with(self.take_over == "weights", "take_over=weights", "vision_from")
        return self._only_with(self.start_from is not None, "start_from", "take_over")


class EvalConfig(Section):
    every: Natural = 500
    """Steps between evaluations. The last step is evaluated too; 0 turns evaluation off."""
    batches: Count = 20
    """Most batches of an evaluation."""


class LogConfig(Section):
    every: Count = 10
    """Steps between rows of `metrics.jsonl`."""
    profile_steps: Steps = ()
    """Steps to profile, such as `10-12`."""
    tensorboard: bool = False
    """Also write the metrics to `tensorboard` in the run folder."""
    wandb: str | None = Field(default=None, min_length=1)
    """Also send them to this project of Weights & Biases."""
