"""Turns a file's entries into tokens. This is what the workers of `prepare` run."""

import array
import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mxla.data.chat import row_parts
from mxla.data.chat.conversations import ChatFormat
from mxla.data.chat.messages import BadEntryError, Conversation, as_messages, from_json, listed_turns
from mxla.data.images.placeholders import ImagePlaceholders, without_images
from mxla.data.readers.entries import (
    EXAMPLE_KEYS,
    IMAGE_KEYS,
    Cells,
    Columns,
    Entry,
    Fault,
    Text,
    find_key,
    has_content,
    no_key,
)
from mxla.data.store.indexed import storage_type
from mxla.data.tokenizers.special_tokens import target_end
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError

_KEYS = ("system", "tools", "messages", "conversations", "prompt", "completion", "text")
_LATER_KEYS = ("functions", "chat_template_kwargs", "documents", *row_parts.KEYS)  # From `data.reader_version` 2 on.

type _Spans = list[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class Reading:
    """The settings that decide the tokens, besides the tokenizer."""

    text_key: str | None = None
    text_unit: str = "file"
    add_start: bool = True
    add_end: bool = True
    quoted_fields: bool = True
    split_sentences: bool = False  # Each is then a sequence.
    pairs_apart: bool = False  # A prompt and its completion are two texts, as T5 reads them.
    pictures: ImagePlaceholders | None = None
    version: int = 2  # `data.reader_version`.

    @property
    def keys(self) -> tuple[str, ...]:
        if self.text_key is not None:
            return (self.text_key,)
        return (*(IMAGE_KEYS if self.pictures else ()), *(_LATER_KEYS if self.version > 1 else ()), *_KEYS)


class Example(NamedTuple):
    ids: list[int]
    trained: list[tuple[int, int]]
    note: Sequence[int] = ()  # Of its images. It goes before the ids, in a sequence of mode 2.


class Encoded(NamedTuple):
    """Documents as `IndexedWriter.add` takes them. An example's sequences are in turn untrained and trained."""

    tokens: np.ndarray
    lengths: np.ndarray
    sequences: np.ndarray
    modes: np.ndarray
    empty: int
    faults: list[str]
    first: dict[bool, str]  # Where the first example (True) and the first text (False) stand.


class Encoder:
    def __init__(self, tokenizer: Tokenizer, reading: Reading) -> None:
        self._tokenizer, self._reading = tokenizer, reading
        self._start = list(tokenizer.start) * reading.add_start
        self._keys_of_a_reply = ["content", "tool_calls"]
        if reading.version > 1:
            self._keys_of_a_reply += ["reasoning_content", "function_calls"]

    def __call__(self, entries: Sequence[tuple[str, Entry]]) -> Encoded:
        """Each entry comes with the words that go before its line number."""
        found: list[str | Example] = []
        faults: list[str] = []
        first: dict[bool, str] = {}
        for where, (number, _, content) in entries:
            try:
                content = self._as_in_json(content)
                document = (
                    self._illustrated(content, where, number) if self._reading.pictures else self._document(content)
                )
            except RecursionError:
                faults.append(f"{where} {number}: it is nested too deeply.")
                continue
            except BadEntryError as error:
                faults.append(f"{where} {number}: {error}")
                continue
            if document:
                found.append(document)
                if isinstance(document, Example) not in first:
                    first[isinstance(document, Example)] = f"{where} {number}"
        texts = [self._parts(document) if isinstance(document, str) else [] for document in found]
        encoded = iter(self._tokenizer.encode(list(itertools.chain.from_iterable(texts))))
        tokens, lengths, sequences, modes = array.array("i"), [], [], []
        for document, parts in zip(found, texts, strict=True):
            if isinstance(document, Example):
                tokens.extend([*document.note, *document.ids])
                edges = [0, *itertools.chain(*document.trained), len(document.ids)]
                runs = [(len(document.note), 2)] * bool(document.note)
                runs += [(b - a, index % 2) for index, (a, b) in enumerate(itertools.pairwise(edges)) if b > a]
            elif own := [ids for ids in itertools.islice(encoded, len(parts)) if ids]:
                runs = [(self._append(ids, tokens, n == 0, n == len(own) - 1), 0) for n, ids in enumerate(own)]
            else:
                continue
            lengths += [length for length, _ in runs]
            modes += [mode for _, mode in runs]
            sequences.append(len(runs))
        return Encoded(
            np.frombuffer(tokens, np.intc).astype(storage_type(self._tokenizer.size)),
            np.array(lengths, np.int32),
            np.array(sequences, np.int32),
            np.array(modes, np.int8),
            len(entries) - len(faults) - len(sequences),
            faults,
            first,
        )

    def _as_in_json(self, content: Any) -> Any:
        """A table's row as JSON would have it: with no filled-in nulls, and with messages that are lists."""
        reading = self._reading
        if not isinstance(content, dict) or reading.text_key is not None:
            return content
        if reading.version == 1:
            unread = IMAGE_KEYS if isinstance(content, Columns) and not reading.pictures else ()
            return {name: value for name, value in content.items() if name not in unread}
        if isinstance(content, Columns):
            return {name: _unfilled(value) for name, value in content.items()}
        if isinstance(content, Cells) and (label := find_key(list(content), "label")):
            return content | {label: row_parts.as_flag(content[label])}
        return content

    def _parts(self, text: str) -> list[str]:
        """The space between two sentences goes with the second, as tokenizers have it."""
        if not self._reading.split_sentences:
            return [text]
        import sentencex

        ends = {
            x["start_index"] + len(x["text"].rstrip())
            for x in sentencex.get_sentence_boundaries("en", text)
            if x["text"].strip()
        }
        return [text[a:b] for a, b in itertools.pairwise([0, *sorted(ends)[:-1], len(text)])]

    def _append(self, ids: Sequence[int], tokens: array.array, first: bool, last: bool) -> int:
        """A text that spells out its start or end token does not get a second one."""
        before, end = len(tokens), self._tokenizer.end
        if first and self._start and list(ids[: len(self._start)]) != self._start:
            tokens.extend(self._start)
        if isinstance(ids, list):
            tokens.fromlist(ids)
        else:
            tokens.frombytes(np.asarray(ids).astype(np.intc).tobytes())
        if last and self._reading.add_end and ids[-1] != end:
            tokens.append(end)
        return len(tokens) - before

    def _illustrated(self, content: Any, where: str, line: int) -> str | Example | None:
        assert self._reading.pictures is not None
        content, paths = _parsed(content) if isinstance(content, str) else content, list[str]()
        if isinstance(content, dict):
            if self._reading.version > 1:
                content = {name: _with_lists(name, value) for name, value in content.items()}
            content, paths = without_images(content)
        document = self._document(content)
        if not isinstance(document, Example):
            if paths and document:
                raise BadEntryError("an image needs a conversation, or a prompt and a completion.")
            return document
        return Example(
            *self._reading.pictures.placed(document.ids, document.trained, paths, where, line, self._tokenizer)
        )

    def _document(self, content: Any) -> str | Example | None:
        if isinstance(content, Text):
            return content.text
        if isinstance(content, Fault):
            raise BadEntryError(content.why)
        if isinstance(content, str):
            content = _parsed(content)
        names = list(content)
        if (
            not self._reading.pictures
            and _is_illustrated(tuple(names), self._reading.keys)
            and any(map(content.get, IMAGE_KEYS))
        ):
            raise BadEntryError(
                "it names images, which would be lost: give the file itself to `mxla train` with model.vision set, "
                "or remove the key."
            )
        values = {key: content[name] for key, name in _keys_among(tuple(names), self._reading.keys)}
        turns, record = values.get("messages") or values.get("conversations"), values
        is_pair = "prompt" in values and values.get("completion") not in (None, "", [])
        if (turns or is_pair) and self._reading.version > 1:
            record = row_parts.parts_of(values)
            if not row_parts.is_trained(record):
                return None
        if turns:
            if self._reading.pairs_apart:
                raise BadEntryError("T5 takes a `prompt` and a `completion`, not a conversation.")
            messages = as_messages(turns, self._reading.version)
            if self._reading.version > 1:
                messages = row_parts.whole_conversation(messages, record)
            return self._conversation(messages, record, 0)
        if is_pair:
            return self._pair(values["prompt"], values["completion"], record)
        if (key := self._reading.keys[-1]) in values:
            return _checked(values[key], key)
        if has_content(names, self._reading.keys):
            return None
        raise BadEntryError(no_key(names, self._reading.keys))

    @functools.cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._tokenizer)

    def _pair(self, prompt: Any, completion: Any, record: dict[str, Any]) -> Example | None:
        version, has_template = self._reading.version, self._tokenizer.description.get("chat_template")
        if version > 1 and not self._reading.pairs_apart:
            prompt, completion = listed_turns(prompt), listed_turns(completion)
        if version > 1 and (self._reading.pairs_apart or not has_template):
            unused = Conversation.of([], *_tools_and_variables(record))
            if unused.tools or unused.variables:
                raise BadEntryError("tools and template variables need a decoder with a chat template: remove them.")
        if self._reading.pairs_apart or not (has_template or isinstance(prompt, list)):
            row_parts.refuse_turns(record)
        if self._reading.pairs_apart:
            if _checked(record.get("system"), "system"):
                raise BadEntryError("T5 takes no `system` text: put it into the prompt.")
            end, texts = target_end(self._tokenizer), [_checked(prompt, "prompt"), _checked(completion, "completion")]
            source, target = ([*ids, *[end] * (list(ids[-1:]) != [end])] for ids in self._tokenizer.encode(texts))
            return Example(source + target, [(len(source), len(source + target))])
        if not isinstance(prompt, list) and not has_template:
            if _checked(record.get("system"), "system"):
                raise BadEntryError("a `system` text needs a chat template: set --chat-template (data.chat_template).")
            prompt, completion = _checked(prompt, "prompt"), _checked(completion, "completion")
            spans = [(len(prompt), len(prompt + completion))]
            example = self._example(prompt + completion, spans, self._tokenizer.encode_spans, close=True)
            if example is None or example.ids[: len(self._start)] == self._start:
                return example
            shift = len(self._start)
            return Example(self._start + example.ids, [(a + shift, b + shift) for a, b in example.trained])
        asked, answered = (
            as_messages(part, version) if isinstance(part, list) else [{"role": role, "content": _checked(part, key)}]
            for part, role, key in ((prompt, "user", "prompt"), (completion, "assistant", "completion"))
        )
        if version > 1:
            asked, answered = row_parts.whole_pair(asked, answered, record)
        return self._conversation(asked + answered, record, len(asked))

    def _conversation(self, messages: list[dict[str, Any]], record: dict[str, Any], first: int) -> Example | None:
        tools, system = record.get("tools"), {"role": "system", "content": _checked(record.get("system"), "system")}
        is_there = system in messages
        if system["content"] and self._reading.version > 1:
            is_there = any(
                x["role"] == "system" and x["content"].strip() == system["content"].strip() for x in messages
            )
        if system["content"] and not is_there:
            if any(message["role"] == "system" for message in messages):
                keys = "a `system` key" if self._reading.version == 1 else "a `system_prompt` or `system` key"
                raise BadEntryError(f"there is {keys} and another system message: keep one.")
            messages, first = [system, *messages], first + 1
        replies = [message for message in messages[first:] if message["role"] == "assistant"]
        if messages and not replies:
            roles = sorted({message["role"] for message in messages[first:]})
            raise BadEntryError(f"there is no `assistant` message to train on, only {roles}.")
        if not any(reply.get(key) for reply in replies for key in self._keys_of_a_reply):
            return None
        if self._reading.version > 1:
            conversation = Conversation.of(messages, *_tools_and_variables(record))
            chat = self._chat.suiting(conversation)
            text, spans = chat.example(conversation, first)
            return self._example(_checked(text, "messages"), spans, chat.encode, close=not chat.closing)
        tools = _parsed(f'{{"tools": {tools}}}')["tools"] if tools and isinstance(tools, str) else tools or None
        text, spans = self._chat.replies(Conversation(messages, tools), first)
        encode = self._tokenizer.encode_spans
        return self._example(_checked(text, "messages"), spans, encode, close=not self._chat.closing)

    def _example(
        self, text: str, spans: _Spans, encode: Callable[[str, _Spans], tuple[list[int], _Spans]], *, close: bool
    ) -> Example | None:
        """With `close`, nothing else would teach the model to stop, so the end token follows the last reply."""
        if not spans:
            return None
        ids, trained = encode(text[: spans[-1][1]] if close else text, spans)
        if close and self._reading.add_end and ids[-1:] != [self._tokenizer.end]:
            ids, trained[-1] = [*ids, self._tokenizer.end], (trained[-1][0], len(ids) + 1)
        edges = np.maximum.accumulate(np.ravel(trained)).reshape(-1, 2).tolist()  # One token can touch two spans.
        return Example(ids, [(a, b) for a, b in edges]) if any(b > max(a, 1) for a, b in edges) else None


def _tools_and_variables(record: dict[str, Any]) -> tuple[Any, Any]:
    """As in transformers, `documents` to answer from are objects, and a variable of the template."""
    variables = from_json(record.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    documents = _with_lists("documents", record.get("documents"))
    if isinstance(variables, dict) and isinstance(documents, list) and any(isinstance(x, dict) for x in documents):
        variables = {"documents": documents} | variables
    if isinstance(variables, dict) and "enable_thinking" in record:
        thinks = row_parts.as_flag(record["enable_thinking"])
        if thinks not in (0, 1) or variables.get("enable_thinking") not in (None, thinks):
            raise BadEntryError("`enable_thinking` is true or false, and the same in chat_template_kwargs.")
        variables = variables | {"enable_thinking": bool(thinks)}
    return record.get("tools") or record.get("functions"), variables


def _with_lists(name: str, cell: Any) -> Any:
    """The list that a cell holds as JSON text, or else the cell."""
    if name in (*IMAGE_KEYS, "documents") and isinstance(cell, str) and cell.startswith("["):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    return cell if name == "text" else listed_turns(cell)


def _unfilled(value: Any) -> Any:
    """Without the nulls of Arrow's structs. Its maps, which arrive as lists of pairs, become objects."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return {key: _unfilled(inner) for key, inner in value}
    if isinstance(value, dict):
        return {key: _unfilled(inner) for key, inner in value.items() if inner is not None}
    return list(map(_unfilled, value)) if isinstance(value, list) else value


@functools.lru_cache(256)
def _keys_among(names: tuple[str, ...], keys: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(key, name) for key in keys if (name := find_key(names, key)) is not None]


@functools.lru_cache(256)
def _is_illustrated(names: tuple[str, ...], keys: tuple[str, ...]) -> bool:
    """Whether an example with these keys can name images."""
    return bool({*names} & {*IMAGE_KEYS} and {key for key, _ in _keys_among(names, keys)} & {*EXAMPLE_KEYS})


def _parsed(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line.lstrip("\ufeff"))  # Joined files have a byte-order mark each.
    except json.JSONDecodeError as error:
        raise BadEntryError(f"not JSON ({error.msg}, column {error.pos + 1}). Give one object a line.") from None
    except (RecursionError, ValueError) as error:
        raise BadEntryError(f"this JSON cannot be read ({error}).") from None
    if not isinstance(value, dict):
        raise BadEntryError(f'expected an object such as {{"text": "..."}}, not {type(value).__name__}.')
    return value


def _checked(text: Any, key: str) -> str:
    if text is None or text != text:  # pandas writes a missing text as NaN.
        return ""
    try:
        text = text.decode() if isinstance(text, bytes) else text
        if not isinstance(text, str):
            raise BadEntryError(
                f"{key!r} holds {type(text).__name__}, not text. Name the text's key with --text-key (data.text_key)."
            )
        text.isascii() or text.encode()
    except UnicodeDecodeError:
        raise BadEntryError(f"{key!r} is not UTF-8 text.") from None
    except UnicodeEncodeError:
        raise BadEntryError("the text holds half of a surrogate pair, which is no character. Remove it.") from None
    return text


def refuse_mixture(first: dict[bool, str]) -> None:
    if len(first) > 1:
        raise InputError(
            f"{first[True]} is a conversation, but {first[False]} is plain text. Give them as separate sources "
            "(repeat --data), or take only the text with --text-key (data.text_key)."
        )
