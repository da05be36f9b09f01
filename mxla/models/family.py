"""`ModelFamily`: all that training, evaluation, generation and export need to know about a kind of model.

The families are the plain decoder, BERT, T5, RETRO and vision-language models. Each has a subclass, which holds what
Megatron spreads over `pretrain_gpt.py`, `pretrain_bert.py` and so on. `models.table.model_family` returns the right
one.

A *row* is one sequence of a batch. *Extra inputs* are those that a model takes beside its tokens, such as T5's encoder
tokens. A family describes them as `InputSpec`s, and the functions at the end check them.
"""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from mxla.config import Config
from mxla.config.families import FAMILY_NAMES
from mxla.config.model import ModelConfig
from mxla.data.chat.conversations import ChatFormat
from mxla.data.sampling.builder import SampleBuilder
from mxla.data.sampling.rows import Batch
from mxla.data.store.neighbours import NeighbourDatabase
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError

if TYPE_CHECKING:
    from mxla.runtime.blocks import Architecture
    from mxla.sharding.layout import Layout

# In generation: takes the tokens so far and their padded length, and returns the model's extra inputs.
type ExtraInputs = Callable[[list[int], int], Mapping[str, np.ndarray]]


class InputSpec(NamedTuple):
    """One of a model's extra inputs, as training gives it."""

    shape: tuple[int, ...]  # The shape of one row, without the batch dimension.
    dtype: type[np.generic] = np.int32
    required: bool = False  # An input that is not required defaults to zeros.
    # A dimension that may have any size outside training, since no weight depends on it, such as the length of T5's
    # encoder input. The index counts the batch dimension as 0.
    free_dimension: int | None = None


class Prompt(NamedTuple):
    """What generation starts from."""

    ids: list[int]
    images: Sequence[str]  # The paths of image files.
    open_database: Callable[[str], NeighbourDatabase]  # Opens a retrieval database by its prefix.


class ModelFamily(abc.ABC):
    """A kind of model, for one model's settings. The defaults are those of a causal model that reads only tokens.

    A subclass imports its layers inside `architecture`, so that all else can be used without Flax.
    """

    samples: ClassVar[type[SampleBuilder]] = SampleBuilder  # Makes this family's training samples from token files.

    causal = True  # A token sees only those before it, and by default its label is the next token.
    supports_kv_cache = False  # The inference engine, and so the server, can run it.
    supports_quantization = False
    supports_megatron_export = False
    takes_images = False
    retrieves = False  # Generation searches the database at `data.paths`, so the encoder's input changes with the text.
    prompt_has_start_token = True  # `data.add_start` applies to a prompt.

    token_inputs: tuple[str, ...] = ()  # The extra inputs that hold ids of the vocabulary.
    placeholder_tokens = 0  # How many of its special tokens only mark a place, so that their embedding is never read.
    evaluation_settings: tuple[str, ...] = ()  # Further settings that `mxla eval` lets the user override.

    def __init__(self, model: ModelConfig) -> None:
        self.model = model

    @property
    def title(self) -> str:
        """The family's name in a message, such as "BERT" or "a vision-language model"."""
        return FAMILY_NAMES.get(self.model.family, "a decoder")

    @abc.abstractmethod
    def architecture(self, layout: "Layout") -> "Architecture":
        """Returns the model's blocks (embedding, attention, MLP, head, ...) in the order in which they run.

        `layout` has the parallel sizes. It is refused if they do not divide the model's sizes.
        """

    # Inputs.

    @property
    def length_multiple(self) -> int:
        """The number by which the length of a row of tokens must divide."""
        return 1

    def input_specs(self, length: int) -> dict[str, InputSpec]:
        """Describes the inputs that the model takes beside its tokens, in training on rows of `length` tokens."""
        return {}

    def blank_inputs(self, rows: int, length: int) -> dict[str, np.ndarray]:
        """Returns zeros for each of the extra inputs, with the shapes and types of training."""
        return {name: np.zeros((rows, *spec.shape), spec.dtype) for name, spec in self.input_specs(length).items()}

    def extra_inputs(self, batch: Mapping[str, Any], *, training_shapes: bool) -> dict[str, Any]:
        """Picks the extra inputs from a batch, fills in their defaults and checks their shapes. They may be traced.

        If `training_shapes`, they must have the shapes of training. Otherwise each one's free dimension may have any
        size.
        """
        specs = self.input_specs(batch["tokens"].shape[1])
        return {name: take_input(batch, name, spec, training_shapes=training_shapes) for name, spec in specs.items()}

    def check_values(self, inputs: Mapping[str, np.ndarray]) -> None:
        """Refuses values that would silently give a wrong result, such as ids that JAX would clamp to a table."""
        for name in ("tokens", "labels", *self.token_inputs):
            check_ids(inputs, name, "model.vocab_size", self.model.vocabulary)
        check_ids(inputs, "positions", "model.max_positions", self.model.max_positions or 0)

    # The tokenizer.

    def special_tokens(self, config: Config, tokenizer: Tokenizer) -> list[str]:
        """Names the special tokens that the model needs. Those that the tokenizer lacks are added in this order."""
        return []

    def special_token_settings(self, tokenizer: Tokenizer) -> dict[str, int | None]:
        """Returns values, by setting name, for those of the model's unset settings that default to a token's id."""
        return {}

    # Training.

    @property
    def row_targets(self) -> tuple[str, ...]:
        """The batch's fields with one label or mask value per row, for a head such as BERT's sentence-order head."""
        return ()

    @property
    def row_loss_masks(self) -> dict[str, str]:
        """For each such head, maps the input with its loss weights to the mask in `row_targets` that they come from."""
        return {}

    def fill_row_targets(self, batch: Batch) -> Batch:
        """Returns the batch's arrays that `row_targets` names, checked, and with defaults for those that it lacks."""
        return {}

    def config_warnings(self, config: Config, *, reads_plain_text: bool) -> Iterator[str]:
        """Yields a warning for the start-up log about each setting that is probably not what was meant.

        `reads_plain_text` says that the run trains on raw text, as opposed to fine-tuning examples or a caller's
        batches.
        """
        yield from ()

    # Generation.

    def require_generation(self) -> None:  # noqa: B027
        """Raises an `InputError` if the model cannot write text."""

    def require_chat(self) -> None:  # noqa: B027
        """Raises an `InputError` if the model cannot take a prompt as a turn of a conversation."""

    def condition_on(self, prompt: Prompt, config: Config, tokenizer: Tokenizer) -> tuple[list[int], ExtraInputs]:
        """Returns the tokens that the decoder starts from, and a function that gives the model's other inputs."""
        return prompt.ids, lambda tokens, length: {}

    def visible_special_tokens(self, tokenizer: Tokenizer) -> Sequence[int]:
        """Returns the special tokens that generated text shows by name. All others are left out of it."""
        return ()

    # Export.

    def stop_tokens(self, tokenizer: Tokenizer, *, chats: bool) -> list[int]:
        """Returns the tokens with which a run teaches the model to stop. `chats` says if it trains on conversations."""
        tokens = [tokenizer.end]
        if chats and tokenizer.description.get("chat_template"):
            tokens.append(ChatFormat(tokenizer).stop)  # type: ignore[arg-type]
        return tokens

    def changed_tokenizer_files(self, files: dict[str, Any], tokenizer: Tokenizer, config: Config) -> dict[str, Any]:
        """Returns those of an exported tokenizer's `files` that must change for it to encode text as training did."""
        return {}


def take_input(batch: Mapping[str, Any], name: str, spec: InputSpec, *, training_shapes: bool) -> Any:
    """Returns the batch's input of this name, or zeros if it is absent and not required. It checks the shape.

    With `training_shapes`, the shape must be exactly that of `spec`. Otherwise `spec.free_dimension` may have any size.
    """
    expected = [len(batch["tokens"]), *spec.shape]
    if spec.required and name not in batch:
        raise InputError(f"This model needs `{name}` beside its tokens, of a shape such as {tuple(expected)}.")
    array = batch[name] if name in batch else np.zeros(expected, spec.dtype)
    if not training_shapes and spec.free_dimension is not None and array.ndim == len(expected):
        expected[spec.free_dimension] = max(array.shape[spec.free_dimension], 1)
    if array.shape != tuple(expected):
        raise InputError(f"The {name} have the shape {array.shape}, but the model needs {tuple(expected)}.")
    return array


def check_ids(inputs: Mapping[str, np.ndarray], name: str, setting: str, limit: int) -> None:
    """Refuses the input `name`, if present, unless it holds integers from 0 to `limit` - 1.

    `setting` is the one that gives the limit. A `limit` of 0 allows any integer.
    """
    ids = inputs.get(name)
    if ids is None:
        return
    if not np.issubdtype(ids.dtype, np.integer):
        raise InputError(f"The {name} must be integers, not {ids.dtype}.")
    if not limit or (ids.min() >= 0 and ids.max() < limit):
        return
    ids = ids.reshape(len(ids), -1)
    row, position = np.argwhere((ids < 0) | (ids >= limit))[0]
    if name == "labels" and ids[row, position] < 0:
        remedy = "Mask such targets with loss_mask."
    else:
        remedy = f"Correct the data, or raise {setting}."
    raise InputError(
        f"The {name} hold {ids[row, position]} at row {row}, position {position}, outside 0 to {limit - 1}. {remedy}"
    )


def check_padding(inputs: Mapping[str, np.ndarray], name: str) -> None:
    """Refuses the padding mask `name`, if present, if it has padding between a row's real tokens.

    Attention masks are one interval of keys per query, and so cannot express such a gap.
    """
    if name not in inputs:
        return
    edges = np.diff(inputs[name] == 0, axis=1, prepend=False, append=False).sum(axis=1)  # Two for each real run.
    if (edges > 2).any():
        raise InputError(f"The {name} is true between real tokens. It must be true at a row's ends only.")
