"""Reads GRPO's prompts from the run's data files, with the other columns that the reward functions get.

They are held in memory. A prompt is a text, which is continued as it is, or messages for the chat template.
"""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mxla.config import Config
from mxla.data.chat import row_parts
from mxla.data.chat.messages import BadEntryError, as_messages
from mxla.data.chat.preferences import KEYS_OF_A_CHAT
from mxla.data.readers.columns import PROMPT_KEYS, no_key, objective_for, renamed, without_instruction, wrong_shape
from mxla.data.readers.entries import IMAGE_KEYS, ArrowRow, Fault, Text, read_entries, unit
from mxla.data.readers.files import SourceFiles, reaching, refuse_pointer
from mxla.data.sampling.datasets import DataRecord
from mxla.data.sampling.shuffles import permute, permute_many
from mxla.data.sampling.splits import locate
from mxla.data.store.cells import as_text, parse_object, tools_and_variables, without_arrow_nulls
from mxla.data.store.sources import reading_of
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.inference.prompts import Prompts
from mxla.training.rollouts.rewards import check_columns, named_columns

_log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    """One row of the data."""

    ids: np.ndarray
    end_tokens: Sequence[int]  # Those of its chat template, if it has messages.
    content: Any  # The text or the messages.
    columns: dict[str, Any]  # The row's other cells, and None for those that only other rows have.
    where: str  # Its file and line.


@dataclasses.dataclass(frozen=True)
class PromptData:
    """A run's training and validation prompts."""

    training: list[Prompt]
    validation: list[Prompt]
    tokenizer: Tokenizer

    @classmethod
    def read(cls, config: Config, tokenizer: Tokenizer) -> Self:
        """Reads `data.paths`, and holds prompts out by the same settings as any fine-tuning examples."""
        data = config.data
        if not data.paths:
            raise InputError("There are no prompts to train on: give --data (data.paths) files with a `prompt` key.")
        reader = _Reader(config, tokenizer)
        located = locate(data, raw=True)
        validation = [prompt for path, files in located.validation for prompt in reader.prompts(path, files)]
        training = []
        for (path, files), own_validation in zip(located.training, located.own_validation, strict=True):
            own = reader.prompts(path, files)
            if own_validation:
                validation += reader.prompts(path, own_validation)
            elif not located.validation:
                ranks = np.arange(len(own))
                if data.validation_seed is not None:
                    ranks = permute_many(ranks, len(own), f"validation:{data.validation_seed}")
                is_kept = ranks < max(round(len(own) * (1 - data.validation_fraction)), 1)
                validation += [prompt for prompt, kept in zip(own, is_kept, strict=True) if not kept]
                own = [prompt for prompt, kept in zip(own, is_kept, strict=True) if kept]
            training += own
        empty = dict.fromkeys(name for prompt in training + validation for name in prompt.columns)
        check_columns(config, list(empty))
        training, validation = (
            [prompt._replace(columns=empty | prompt.columns) for prompt in prompts]
            for prompts in (training, validation)
        )
        return cls(training, validation, tokenizer)

    @property
    def longest(self) -> int:
        return max(len(prompt.ids) for prompt in self.training + self.validation)

    @property
    def has_chats(self) -> bool:
        return any(isinstance(prompt.content, list) for prompt in self.training)

    def fitting(self, config: Config) -> Self:
        """Returns the prompts with room for a whole completion in every stage. `data.overlong` may drop others."""
        seq_len = min(config.train.seq_len, *(int(stage.get("train.seq_len", 2**31)) for stage in ({}, *config.stages)))
        new_tokens = config.grpo.max_new_tokens - 1  # The last is only a label.
        training, validation = (
            [prompt for prompt in prompts if len(prompt.ids) + new_tokens <= seq_len]
            for prompts in (self.training, self.validation)
        )
        too_long = len(self.training) + len(self.validation) - len(training) - len(validation)
        if too_long and (config.data.overlong == "refuse" or not training):
            dropping = " To leave those prompts out, set data.overlong=drop." if training else ""
            raise InputError(
                f"With grpo.max_new_tokens={config.grpo.max_new_tokens}, the data has {too_long:,} examples that do "
                f"not fit in train.seq_len={seq_len}; the longest needs {self.longest + new_tokens}. "
                f"Lower grpo.max_new_tokens, or raise train.seq_len if the model allows it.{dropping}"
            )
        if too_long:
            _log.warning("%d prompts leave no room in train.seq_len=%d, and are left out", too_long, seq_len)
        _log.info("data: %s prompts, and %s held out", f"{len(training):,}", f"{len(validation):,}")
        return dataclasses.replace(self, training=training, validation=validation)

    def at(self, index: int, seed: int) -> Prompt:
        """Returns the run's prompt of this index. Each epoch has a shuffle of its own."""
        epoch, place = divmod(index, len(self.training))
        return self.training[permute(place, len(self.training), f"prompts:{seed}:{epoch}")]

    @functools.cached_property
    def record(self) -> DataRecord:
        """What a resumed run must agree with. The other columns may change, as the rewards may."""
        digest = hashlib.sha256()
        for prompt in self.training:
            digest.update(json.dumps(prompt.ids.tolist()).encode())
        return DataRecord(tokens=digest.hexdigest()[:32])


class _Reader:
    """Parses and tokenizes rows."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._data = config.data
        self._columns = without_instruction(reading_of(config.data).columns)
        self._named = named_columns(config)
        start = tokenizer.start if config.data.add_start else ()
        self._encoder = Prompts(tokenizer, config.model.vocabulary, start, end_tokens=())

    def prompts(self, path: str, files: SourceFiles) -> list[Prompt]:
        if files.prefixes or not files.raw:
            raise InputError(f"{path} has no rows of prompts: GRPO reads JSON lines, CSV or Parquet, not token files.")
        files.report()
        prompts = []
        for where, content in self._entries(files):
            try:
                prompts.append(self._prompt(content, where))
            except (BadEntryError, InputError) as error:
                if not self._data.skip_bad_lines:
                    raise InputError(
                        f"{where}: {error} --skip-bad-lines (data.skip_bad_lines) skips such lines."
                    ) from None
                _log.warning("skipped %s: %s", where, error)
        if not prompts:
            raise InputError(f"There is no prompt in {path}.")
        return prompts

    def _entries(self, files: SourceFiles) -> Iterator[tuple[str, Any]]:
        data = self._data
        for file in files.raw:
            refuse_pointer(file, file.stamp()[1])
            with reaching(file), file.open() as raw:
                entries = read_entries(file, raw, PROMPT_KEYS, self._columns, data.text_unit, data.quoted_fields)
                yield from ((f"{file}, {unit(file)} {number}", content) for number, _, content in entries)

    def _prompt(self, content: Any, where: str) -> Prompt:
        if isinstance(content, Fault):
            raise BadEntryError(content.why)
        if isinstance(content, Text):
            raise BadEntryError(wrong_shape("cross_entropy", "grpo"))
        row = parse_object(content) if isinstance(content, str) else content
        if type(row) is dict:  # The readers have renamed a table's columns.
            row = dict(zip(renamed(list(row), self._columns), row.values(), strict=True))
        elif isinstance(row, ArrowRow):
            row = {name: without_arrow_nulls(value) for name, value in row.items()}
        columns = {name: cell for name, cell in row.items() if name.strip().lower() != "prompt"}
        parts = {name.strip().lower(): cell for name, cell in row.items()}
        filled = row_parts.cleaned(parts)
        content = row_parts.prompt_alone(filled)
        if content is None:
            raise BadEntryError("the prompt is empty." if "prompt" in parts else no_key(list(row), PROMPT_KEYS))
        # A reward function that names a column such as `completion` means it as the right answer.
        fitting = objective_for(["prompt", *(name for name in filled if name not in self._named)])
        if fitting and fitting != "grpo":
            raise BadEntryError(f"{wrong_shape(fitting, 'grpo')} Or name those keys among a reward's parameters.")
        if filled.keys() & IMAGE_KEYS:
            raise BadEntryError("it names images, which GRPO cannot read.")
        if not isinstance(content, list):
            content = as_text(content, "prompt")
            if not parts.keys() & KEYS_OF_A_CHAT:
                return Prompt(np.array(self._encoder.of_text(content), np.int32), (), content, columns, where)
            content = [{"role": "user", "content": content}]
        messages = _whole_prompt(as_messages(content), filled)
        tools, variables = tools_and_variables(filled)
        chat = self._encoder.of_chat(messages, variables, tools=tools)
        return Prompt(np.array(chat.ids, np.int32), chat.end_tokens, messages, columns, where)


def _whole_prompt(messages: list[dict[str, Any]], row: dict[str, Any]) -> list[dict[str, Any]]:
    """Adds the row's history and system text to its messages, and refuses a prompt that holds its own answer."""
    if messages[-1]["role"] == "assistant":
        raise BadEntryError("the prompt ends with a reply: move that to a column of its own, such as `answer`.")
    messages, _ = row_parts.whole_pair(messages, [], {"history": row.get("history", [])})
    return row_parts.missing_system(messages, as_text(row.get("system"), "system")) + messages
