"""The `data`, `checkpoint`, `eval` and `log` sections, which say what a run reads and writes.

The docstring under each setting is its entry in the manual. Its `OnResume` marker says what happens when a run resumes:
a `FREE` setting may change, a `FIXED` one may not, an `INHERITED` one defaults to the checkpoint's value, and a
`SAME_DATA` one may change if the training data stays the same. `eval` and `log` are free as a whole.
An `INHERITED_AND_FIXED` setting is both, or fixed only under the condition that ends its marker's name. A resume may
leave out a `FIXED_IF_GIVEN` setting, but may not give it another value.

`Count` is a positive integer, `Natural` may be 0, `Positive` is a float above 0, and `Fraction` one in [0, 1). `Number`
refuses a boolean, `Steps` lists steps or ranges of them, and `OneOrMany` takes a single value for a list. The call
`_only_with(condition, needs, *names)` refuses the named settings if they are changed while the condition is false.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from mxla.config.on_resume import OnResume
from mxla.config.section import Count, Fraction, Natural, NonNegative, Number, OneOrMany, Positive, Section
from mxla.config.training import Steps


def _as_split(value: Any) -> str:
    """Returns a split as text. It must have one to three numbers, of which the first, for training, is not 0."""
    is_list = isinstance(value, list | tuple)
    text = ",".join(map(str, value)) if is_list else str(value).strip("[]'\" ")
    number = r"(\d+\.?\d*|\.\d+)"
    is_well_formed = re.fullmatch(rf"{number}(\s*[,/ ]\s*{number}){{0,2}}", text)
    if not is_well_formed or float(re.findall(number, text)[0]) == 0:
        raise ValueError(f"{text!r} is no split: give the shares of training, validation and test, such as 969,30,1")
    return text


def _check_blend(prefix: str, paths: tuple[str, ...], weights: tuple[float, ...]) -> None:
    """Checks that there is no weight, or one for each path. `prefix` begins the two settings' names."""
    if weights and len(weights) != len(paths):
        raise ValueError(f"there are {len(weights)} {prefix}weights for {len(paths)} {prefix}paths: give one each")


class MaskingConfig(Section):
    """How the samples of BERT (masked language modelling) and T5 (span corruption) are masked."""

    probability: Annotated[Positive, OnResume.INHERITED] = Field(default=0.15, lt=1)
    """Fraction of a sample's tokens that are masked for BERT or T5 to predict (`--mask-prob`)."""
    short_probability: Annotated[Fraction, OnResume.INHERITED] = 0.1
    """Fraction of BERT's or T5's samples that are shortened to a random length (`--short-seq-prob`)."""
    longest_span: Annotated[Count | None, OnResume.INHERITED] = Field(default=None, le=512)
    """Maximum number of words in a masked span. Default: 3 for BERT and 10 for T5."""
    whole_words: Annotated[bool, OnResume.INHERITED] = True
    """Use whole-word masking: a WordPiece that begins with `##` is masked with the piece before it."""
    sentinels: Annotated[Count, OnResume.FIXED] = Field(default=100, le=10_000)
    """Number of T5 sentinel tokens (`<extra_id_0>`, ...) added to a tokenizer that has none (`--vocab-extra-ids`)."""


class FimConfig(Section):
    """Fill-in-the-middle training (Bavarian et al., 2022; Megatron's `--fim-data`). Setting `rate` turns it on."""

    rate: Annotated[Positive, Field(le=1)]
    """Fraction of the documents whose middle is moved to their end (`--fim-rate`)."""
    spm_rate: Annotated[NonNegative, Field(le=1)] = 0.5
    """Fraction of those that have the suffix first (SPM), and not the prefix (PSM)."""
    prefix_token: str = "<fim_prefix>"
    """The token that begins such a document."""
    middle_token: str = "<fim_middle>"
    """The token after which the middle is predicted."""
    suffix_token: str = "<fim_suffix>"
    """The token before the suffix."""
    split_token: str | None = None
    """A token between the files of one document, each of which is then rearranged alone (`--fim-split-sample`)."""
    fragment_rate: Annotated[NonNegative, Field(le=1)] = 0.5
    """With `split_token`, the fraction of a chosen document's files that are rearranged."""
    skip_prefix: str | None = Field(default=None, min_length=1)
    """Text that begins with this is never rearranged (`--fim-no-prefix`)."""

    @model_validator(mode="after")
    def _has_fragments(self) -> Self:
        return self._only_with(self.split_token is not None, "split_token", "fragment_rate")


_Column = Annotated[Annotated[str, Field(min_length=1)] | None, OnResume.SAME_DATA]


class ColumnsConfig(Section):
    """The names that data files have for the parts of an example. A file without such a name is read as usual."""

    prompt: _Column = None
    """Key or column of the prompt, such as `question`."""
    completion: _Column = None
    """Key or column of the prompt's answer, which is trained on."""
    messages: _Column = None
    """Key or column of a whole conversation."""
    system: _Column = None
    """Key or column of the system prompt."""
    history: _Column = None
    """Key or column of the turns before the prompt."""
    reasoning: _Column = None
    """Key or column of the answer's reasoning."""
    tools: _Column = None
    """Key or column of the tools' definitions."""
    chosen: _Column = None
    """Key or column of the preferred answer, for DPO."""
    rejected: _Column = None
    """Key or column of the other answer."""

    @model_validator(mode="after")
    def _are_distinct(self) -> Self:
        names = [name.strip().lower() for name in self.model_dump(exclude_none=True).values()]
        if len(set(names)) < len(names):
            raise ValueError("two parts of an example have the same column: give each its own")
        return self


class DataConfig(Section):
    """The training and validation data, its tokenizer, and how it is packed into samples."""

    paths: Annotated[tuple[str, ...], OneOrMany, OnResume.INHERITED] = ()
    """Training data sources: files, folders, globs, fsspec URLs, prefixes of `.bin`/`.idx` files, `demo` or `mock`."""
    weights: Annotated[tuple[Positive, ...], OneOrMany, OnResume.INHERITED_AND_FIXED_IN_MEGATRON_ORDER] = ()
    """Blend weight of each source in `data.paths`. Default: sources are sampled in proportion to their size."""
    validation_paths: Annotated[tuple[str, ...], OneOrMany, OnResume.SAME_DATA] = ()
    """Validation data sources. Default: each training source's validation split, or else a share of it."""
    validation_weights: Annotated[tuple[Positive, ...], OneOrMany, OnResume.FREE] = ()
    """Blend weight of each source in `data.validation_paths`."""
    validation_fraction: Annotated[Fraction, OnResume.SAME_DATA] = 0.02
    """Fraction of each training source that is held out for validation: a sample of examples, or the end of text."""
    validation_seed: Annotated[Natural | None, OnResume.INHERITED_AND_FIXED] = 0
    """Seed of the sample of SFT examples that is held out for validation. `null` holds out the last examples."""
    split: Annotated[Annotated[str, BeforeValidator(_as_split)] | None, OnResume.SAME_DATA] = None
    """Train, validation and test shares, such as `969,30,1` (Megatron's `--split`). Replaces `validation_fraction`."""
    order: Annotated[Literal["native", "megatron"], OnResume.FIXED] = "native"
    """Order of the samples: mxla's own shuffle, or exactly that of Megatron's datasets."""
    samples: Annotated[Count | None, OnResume.SAME_DATA] = None
    """With `order=megatron`, the number of training samples to index, which fixes the shuffle. Default: the run's."""
    phases: Annotated[tuple[Count, ...], OneOrMany, OnResume.INHERITED] = ()
    """With `order=megatron`, steps after which the run exits and may resume on other data, from that data's start."""
    packing: Annotated[bool, OnResume.FIXED] = True
    """Use sequence packing: fill each sequence with several documents, instead of one document and padding."""
    pack_tokens: Annotated[Count | None, OnResume.INHERITED_AND_FIXED] = None
    """Most SFT tokens packed into a sequence. Default: `train.seq_len`, lowered so that a fine-tune lasts 100 steps."""
    isolate_documents: Annotated[bool, OnResume.INHERITED] = True
    """Mask attention between the documents of a packed sequence (Megatron's `--reset-attention-mask`)."""
    reset_positions: Annotated[bool | None, OnResume.INHERITED] = None
    """Restart position ids at each packed document (`--reset-position-ids`). Default: `isolate_documents`."""
    mask_end_loss: Annotated[bool, OnResume.INHERITED] = False
    """In packed text, do not train on the token that follows a document's end (Megatron's `--eod-mask-loss`)."""
    tokenizer: Annotated[str, OnResume.SAME_DATA] = "bytes"
    """The tokenizer: `bytes`, a Hub name, a folder, a file, or `numbers:N` (N bare ids; the last ends a document)."""
    end_token: Annotated[str | None, OnResume.SAME_DATA] = None
    """The end-of-document (EOD) token. Default: the tokenizer's `eos_token`."""
    added_tokens: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], OneOrMany, OnResume.SAME_DATA] = ()
    """Strings to add to the tokenizer as one new token each. With `--from`, the embedding grows to fit them."""
    chat_template: Annotated[str | None, OnResume.SAME_DATA] = None
    """The chat template: a Jinja file, or `plain` for the built-in one. Default: the tokenizer's template."""
    token_pattern: Annotated[str | None, OnResume.SAME_DATA] = None
    """How a tiktoken file splits text: `gpt2`, `cl100k`, `o200k`, `qwen`, `megatron_v1`, `megatron_v2` or a regex."""
    tiktoken_size: Annotated[Count | None, OnResume.SAME_DATA] = None
    """The size to which Megatron's TikTokenizer is cut (`--vocab-size`). Default: the file's, up to 131,072."""
    tiktoken_reserved: Annotated[Count | None, OnResume.SAME_DATA] = Field(default=None, le=1_000_000)
    """The ids that it keeps for special tokens, before all others (`--tiktoken-num-special-tokens`). Default: 1000."""
    tiktoken_special: Annotated[tuple[str, ...], OneOrMany, OnResume.SAME_DATA] = ()
    """The names of its first special tokens. Default: Megatron's, which begin `<unk>`, `<s>`, `</s>`."""
    text_key: Annotated[str | None, OnResume.SAME_DATA] = None
    """JSON key or column that holds the text. Default: a record's conversation if it has one, or else `text`."""
    text_unit: Annotated[Literal["file", "paragraph", "line"], OnResume.SAME_DATA] = "file"
    """What counts as one document in a plain text file."""
    quoted_fields: Annotated[bool, OnResume.SAME_DATA] = True
    """Allow quoted fields in CSV and TSV files. If this is off, a quotation mark is ordinary text."""
    add_start: Annotated[bool, OnResume.SAME_DATA] = True
    """Begin each document with the BOS token, if the tokenizer adds one by default."""
    add_end: Annotated[bool, OnResume.SAME_DATA] = True
    """Append the end-of-document token to each document (Megatron's `--append-eod`)."""
    skip_bad_lines: Annotated[bool, OnResume.SAME_DATA] = False
    """Skip and count the lines of a data file that cannot be read, instead of stopping with an error."""
    image_folder: Annotated[str | None, OnResume.FREE] = None
    """Base folder of relative image paths. Default: the folder of the data file that names the image."""
    keep_positions: Annotated[bool, OnResume.FREE] = True
    """When starting `--from` another run, continue after the samples that it consumed from each shared source."""
    overlong: Annotated[Literal["refuse", "drop", "truncate"], OnResume.INHERITED_AND_FIXED_IF_TRUNCATING] = "refuse"
    """What to do with an SFT example that is longer than `train.seq_len`."""
    reader_version: Annotated[int, Field(ge=1, le=2), Number, OnResume.INHERITED_AND_FIXED] = 2
    """Version of the rules that turn files into tokens. A run keeps the version it began with; 1 is mxla 0.1's."""
    columns: ColumnsConfig = ColumnsConfig()
    masking: MaskingConfig = MaskingConfig()
    fim: Annotated[FimConfig | None, OnResume.INHERITED] = None

    @property
    def split_shares(self) -> tuple[float, ...]:
        """The numbers in `split`, not normalised. It is empty if `split` is not set."""
        return tuple(map(float, re.findall(r"[\d.]+", self.split or "")))

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        """Checks that a blend has a weight for each source, and that no setting is without effect."""
        _check_blend("", self.paths, self.weights)
        _check_blend("validation_", self.validation_paths, self.validation_weights)
        self._only_with(not self.validation_paths, "an empty validation_paths", "validation_fraction", "split")
        if self.validation_seed is not None:  # Any run that was saved before the setting existed has None.
            self._only_with(not self.validation_paths, "an empty validation_paths", "validation_seed")
        if self.columns != ColumnsConfig() and (self.text_key is not None or self.reader_version == 1):
            raise ValueError("columns has no effect with text_key, or in a run that began under mxla 0.1")
        self._only_with(self.split is None, "split=null", "validation_fraction")
        self._only_with(self.order == "megatron", "order=megatron", "samples", "phases")
        self._only_with(self.order == "native", "order=native", "packing")
        return self._only_with(self.packing, "packing=true", "mask_end_loss", "pack_tokens")


class CheckpointConfig(Section):
    """Where and when checkpoints are saved, and which weights a run starts from."""

    every: Annotated[Natural, OnResume.INHERITED] = 1000
    """Steps between checkpoints. The last step and the start of a WSD decay are always saved; 0 saves only those."""
    keep: Annotated[Count, OnResume.INHERITED] = 3
    """Recent checkpoints to keep, besides milestones, a WSD decay's start, and the last before the training changed."""
    keep_every: Annotated[Count | None, OnResume.INHERITED] = None
    """Save a milestone checkpoint, which is never removed, at each multiple of this step."""
    folder: Annotated[str | None, OnResume.FREE] = Field(default=None, min_length=1)
    """Folder or URL (`gs://`, `s3://`) for this run's checkpoints alone. Default: `checkpoints` in the run folder."""
    resume_step: Annotated[Count | None, OnResume.FREE] = None
    """Roll back once to the checkpoint of this step (`--ckpt-step`). Later checkpoints are moved aside."""
    start_from: Annotated[str | None, OnResume.FIXED_IF_GIVEN] = None
    """Saved model whose weights a new run starts from (`--from`; Megatron's `--pretrained-checkpoint`)."""
    megatron_flags: Annotated[tuple[str, ...], OnResume.INHERITED] = ()
    """The training flags that `mxla megatron` took from Megatron Bridge's checkpoint, and takes again on a resume."""
    vision_from: Annotated[str | None, OnResume.FIXED_IF_GIVEN] = None
    """Hugging Face CLIP, SigLIP or RADIO model from which a new run takes its ViT weights and `model.vision`."""
    take_over: Annotated[Literal["weights", "position", "optimizer"], OnResume.FREE] = "weights"
    """What `--from` loads: only weights (as `--finetune`), also the step and data position, or also Adam's state."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        self._only_with(self.take_over == "weights", "take_over=weights", "vision_from")
        return self._only_with(self.start_from is not None, "start_from", "take_over")


class EvalConfig(Section):
    """Evaluation on the validation data during training."""

    every: Natural = 500
    """Steps between evaluations (`--eval-interval`). The last step is evaluated too; 0 turns evaluation off."""
    batches: Count = 20
    """Maximum number of batches in one evaluation (`--eval-iters`)."""
    tasks: Annotated[tuple[str, ...], OneOrMany] = ()
    """Tasks of lm-evaluation-harness, as names or YAML files, to score at each evaluation. Needs `mxla[eval]`."""
    task_limit: Count | None = None
    """The most examples of each task that are scored (lm-eval's `--limit`). Default: all."""

    @model_validator(mode="after")
    def _tasks_are_scored(self) -> Self:
        self._only_with(self.every > 0, "every above 0", "tasks")
        return self._only_with(bool(self.tasks), "tasks", "task_limit")


class LogConfig(Section):
    """Logging of metrics, and profiling."""

    every: Count = 10
    """Steps between the rows that are logged to `metrics.jsonl` (`--log-interval`)."""
    profile_steps: Steps = ()
    """Steps to record with the profiler, such as `10-12`."""
    layer_norms: bool = False
    """Also log the norm of each layer's gradient and of its weights."""
    attention_logits: bool = False
    """Also log each layer's largest attention logit (`--log-max-attention-logit`). It costs a second attention pass."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, to `tensorboard` in the run folder."""
    wandb: str | None = Field(default=None, min_length=1)
    """Name of a Weights & Biases project to which the metrics are also sent."""
