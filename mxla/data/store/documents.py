"""Turns a file's entries (its lines or rows) into tokens. The workers of `prepare.py` run it.

It is the counterpart of `Encoder` in Megatron's tools/preprocess_data.py. Each entry becomes a *document*: plain text,
or an *example* for fine-tuning, which is a conversation or a prompt with its completion. As in Megatron's .idx files, a
document is stored as one or more *sequences* of consecutive tokens. *Trained* tokens are those that count in the loss.

An entry's `content` is a line of JSON that is not yet parsed, a dictionary (such as an `ArrowRow` or a `CsvRow`), a
`Text` from a plain text file, or a `Fault` that says why it could not be read. A `row` holds the values that are read
from it, under the spellings of `Reading.keys`. A `TextSpan` is a (start, stop) of characters or, once encoded, tokens.

Tokens are cached, so a change here that gives other tokens must raise `_VERSION` in `prepare.py`. A run that began
under mxla 0.1 must keep getting the tokens that it got then. The `as_in_mxla_0_1` branches are for those runs alone:
that release read fewer keys, and took a conversation as it stood, without normalizing or checking it.
"""

import array
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mxla.data.chat import row_parts
from mxla.data.chat.conversations import ChatFormat
from mxla.data.chat.messages import BadEntryError, Conversation, as_messages, listed_turns
from mxla.data.chat.preferences import KEYS_OF_A_CHAT, prompt_and_answers
from mxla.data.images.placeholders import ImagePlaceholders, without_images
from mxla.data.readers.columns import (
    EXAMPLE_KEYS,
    PREFERENCE_KEYS,
    Columns,
    find_key,
    has_content,
    no_key,
    renamed,
    wrong_shape,
)
from mxla.data.readers.entries import (
    IMAGE_KEYS,
    ArrowRow,
    CsvRow,
    Entry,
    Fault,
    Text,
)
from mxla.data.store.cells import as_text, parse_object, tools_and_variables, with_lists, without_arrow_nulls
from mxla.data.store.indexed import IMAGE_HEADER_MODE, REJECTED_MODE, storage_type
from mxla.data.tokenizers.special_tokens import target_end
from mxla.data.tokenizers.tokenizer import TextSpan, Tokenizer
from mxla.errors import InputError

# "text" must stay last: `_document` and `readers/entries.py` take the last key for that of plain text.
_KEYS = ("system", "tools", "messages", "conversations", "prompt", "completion", "text")
_LATER_KEYS = ("functions", "chat_template_kwargs", "documents", *row_parts.KEYS)  # mxla 0.1 did not read these.

# The .idx file stores a mode for each sequence. An example's sequences alternate between 0 (untrained) and 1 (trained).
_PLAIN_TEXT_MODE = 0


@dataclasses.dataclass(frozen=True)
class Reading:
    """The settings that decide the tokens, besides the tokenizer. A change of a field tokenizes the data again."""

    text_key: str | None = None  # If set, only this key or column is read, and as plain text.
    text_unit: str = "file"  # What one document of a plain text file is: the "file", a "paragraph" or a "line".
    add_start: bool = True  # A document begins with BOS, if the tokenizer adds one by default.
    add_end: bool = True  # A document ends with the end token, as with Megatron's `--append-eod`.
    quoted_fields: bool = True  # CSV and TSV files may quote their fields.
    split_sentences: bool = False  # Each sentence is then a sequence of its own.
    pairs_apart: bool = False  # A prompt and its completion are two texts, as T5 reads them.
    pictures: ImagePlaceholders | None = None  # For a vision-language model: turns images into placeholder tokens.
    version: int = 2  # `data.reader_version`.
    columns: Columns = ()
    preferences: bool = False  # Each entry is a pair of a chosen and a rejected answer, for DPO.

    @property
    def as_in_mxla_0_1(self) -> bool:
        """Whether files are read by mxla 0.1's rules, so that a run that began under it keeps its tokens."""
        return self.version == 1

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys or columns that are read from an entry. The last is that of plain text."""
        if self.text_key is not None:
            return (self.text_key,)
        if self.preferences:
            return PREFERENCE_KEYS
        image_keys = IMAGE_KEYS if self.pictures else ()
        later_keys = () if self.as_in_mxla_0_1 else _LATER_KEYS
        return (*image_keys, *later_keys, *_KEYS)


class Example(NamedTuple):
    """A tokenized fine-tuning example, with the token spans that have a loss."""

    ids: list[int]
    trained: list[TextSpan]
    header: Sequence[int] = ()  # Lists the images. It goes before the ids, in a sequence of its own.
    rejected: "Example | None" = None  # It follows in the same document, if this is a pair's chosen answer.

    def sequences(self) -> list[tuple[int, int]]:
        """Returns the length and the mode of each sequence."""
        edges = [0, *itertools.chain(*self.trained), len(self.ids)]
        # Every second stretch is a trained span.
        sequences = [(len(self.header), IMAGE_HEADER_MODE)]
        sequences += [(stop - start, index % 2) for index, (start, stop) in enumerate(itertools.pairwise(edges))]
        if self.rejected:
            (length, mode), *others = self.rejected.sequences()
            sequences += [(1, REJECTED_MODE), (length - 1, mode), *others]
        return [(length, mode) for length, mode in sequences if length > 0]


class Encoded(NamedTuple):
    """Documents as `IndexedWriter.add` takes them. An example alternates untrained and trained sequences."""

    tokens: np.ndarray
    lengths: np.ndarray  # Tokens in each sequence.
    sequences: np.ndarray  # Sequences in each document.
    modes: np.ndarray  # The mode of each sequence.
    empty: int  # Entries that gave no document.
    faults: list[str]  # A message for each entry that could not be read.
    first: dict[bool, str]  # The file and line of the first example (key True) and of the first text (key False).


class DocumentEncoder:
    """Tokenizes entries: plain text, prompts with completions, and conversations."""

    def __init__(self, tokenizer: Tokenizer, reading: Reading) -> None:
        self._tokenizer = tokenizer
        self._reading = reading
        self._start = list(tokenizer.start) if reading.add_start else []
        self._renamed_pair_keys = {key for key, _ in reading.columns} & {"prompt", "completion"}
        self._reply_keys = ["content", "tool_calls"]
        if not reading.as_in_mxla_0_1:
            self._reply_keys += ["reasoning_content", "function_calls"]

    def __call__(self, entries: Sequence[tuple[str, Entry]]) -> Encoded:
        """Tokenizes the entries, and collects a message for each one that cannot be read.

        Each item is `(where, (line or row number, size, content))`. `where` names the file in a message, and the
        number follows it.
        """
        documents: list[str | Example] = []
        faults: list[str] = []
        first_places: dict[bool, str] = {}
        for where, (number, _, content) in entries:
            try:
                content = self._as_in_json(self._with_our_keys(content))
                if self._reading.pictures:
                    document = self._document_with_images(content, where, number)
                else:
                    document = self._document(content)
            except RecursionError:
                faults.append(f"{where} {number}: it is nested too deeply.")
                continue
            except BadEntryError as error:
                faults.append(f"{where} {number}: {error}")
                continue
            if document:
                documents.append(document)
                is_example = isinstance(document, Example)
                if is_example not in first_places:
                    first_places[is_example] = f"{where} {number}"
        # Examples are tokens already. All plain texts are tokenized here, in one batch.
        texts = [self._sentences(document) if isinstance(document, str) else [] for document in documents]
        encoded = iter(self._tokenizer.encode(list(itertools.chain.from_iterable(texts))))
        tokens = array.array("i")
        lengths: list[int] = []
        modes: list[int] = []
        sequence_counts: list[int] = []
        for document, parts in zip(documents, texts, strict=True):
            sequences = []  # The length and the mode of each of the document's sequences.
            if isinstance(document, Example):
                tokens.extend([*document.header, *document.ids, *(document.rejected.ids if document.rejected else ())])
                sequences = document.sequences()
            else:
                sentences = [ids for ids in itertools.islice(encoded, len(parts)) if ids]
                if not sentences:
                    continue
                for index, ids in enumerate(sentences):
                    length = self._append(ids, tokens, first=index == 0, last=index == len(sentences) - 1)
                    sequences.append((length, _PLAIN_TEXT_MODE))
            lengths += [length for length, _ in sequences]
            modes += [mode for _, mode in sequences]
            sequence_counts.append(len(sequences))
        return Encoded(
            tokens=np.frombuffer(tokens, np.intc).astype(storage_type(self._tokenizer.size)),
            lengths=np.array(lengths, np.int32),
            sequences=np.array(sequence_counts, np.int32),
            modes=np.array(modes, np.int8),
            empty=len(entries) - len(faults) - len(sequence_counts),
            faults=faults,
            first=first_places,
        )

    def _with_our_keys(self, content: Any) -> Any:
        """Applies `data.columns` to JSON. The readers have applied them to a table's rows."""
        columns = self._reading.columns
        if not columns or not (isinstance(content, str) or type(content) is dict):
            return content
        row = parse_object(content) if isinstance(content, str) else content
        return dict(zip(renamed(list(row), columns), row.values(), strict=True))

    def _as_in_json(self, content: Any) -> Any:
        """Returns a table's row as JSON would have it: without filled-in nulls, and with a typed `label`."""
        reading = self._reading
        if not isinstance(content, dict) or reading.text_key is not None:
            return content
        if reading.as_in_mxla_0_1:
            unread = IMAGE_KEYS if isinstance(content, ArrowRow) and not reading.pictures else ()
            return {name: value for name, value in content.items() if name not in unread}
        if isinstance(content, ArrowRow):
            return {name: without_arrow_nulls(value) for name, value in content.items()}
        if isinstance(content, CsvRow) and (label := find_key(list(content), "label")):
            return content | {label: row_parts.as_flag(content[label])}
        return content

    def _sentences(self, text: str) -> list[str]:
        """Splits a text into sentences, if the settings ask for that.

        The space between two sentences goes with the second, since tokenizers attach it to the next word.
        """
        if not self._reading.split_sentences:
            return [text]
        import sentencex

        ends = {
            sentence["start_index"] + len(sentence["text"].rstrip())
            for sentence in sentencex.get_sentence_boundaries("en", text)
            if sentence["text"].strip()
        }
        return [text[start:stop] for start, stop in itertools.pairwise([0, *sorted(ends)[:-1], len(text)])]

    def _append(self, ids: Sequence[int], tokens: array.array, first: bool, last: bool) -> int:
        """Appends a text's ids, and returns how many tokens that added.

        A document's `first` text gets the start token and its `last` the end token, unless the text spells that out.
        """
        before = len(tokens)
        end = self._tokenizer.end
        if first and self._start and list(ids[: len(self._start)]) != self._start:
            tokens.extend(self._start)
        if isinstance(ids, list):
            tokens.fromlist(ids)
        else:
            tokens.frombytes(np.asarray(ids).astype(np.intc).tobytes())
        if last and self._reading.add_end and ids[-1] != end:
            tokens.append(end)
        return len(tokens) - before

    def _document_with_images(self, content: Any, where: str, line: int) -> str | Example | None:
        """Reads an entry as `_document` does, and expands its images into placeholder tokens."""
        assert self._reading.pictures is not None
        if isinstance(content, str):
            content = parse_object(content)
        paths: list[str] = []
        if isinstance(content, dict):
            if not self._reading.as_in_mxla_0_1:
                content = {name: with_lists(name, value) for name, value in content.items()}
            content, paths = without_images(content)
        document = self._document(content)
        if not isinstance(document, Example):
            if paths and document:
                raise BadEntryError("an image needs a conversation, or a prompt and a completion.")
            return document
        pictures = self._reading.pictures
        ids, trained, header = pictures.placed(document.ids, document.trained, paths, where, line, self._tokenizer)
        return Example(ids, trained, header)

    def _document(self, content: Any) -> str | Example | None:
        """Reads an entry as plain text or as a tokenized example. Returns None if it has nothing to learn."""
        if isinstance(content, Text):
            if self._reading.preferences:
                raise BadEntryError(wrong_shape("cross_entropy", "dpo"))
            return content.text
        if isinstance(content, Fault):
            raise BadEntryError(content.why)
        if isinstance(content, str):
            content = parse_object(content)
        names = list(content)
        if (
            not self._reading.pictures
            and _can_name_images(tuple(names), self._reading.keys)
            and any(map(content.get, IMAGE_KEYS))
        ):
            raise BadEntryError(
                "it names images, which would be lost: give the file itself to `mxla train` with model.vision set, "
                "or remove the key."
            )
        values = {key: content[name] for key, name in _keys_among(tuple(names), self._reading.keys)}
        if self._reading.preferences:
            return self._preference({name.strip().lower(): cell for name, cell in content.items()}, names)
        if not self._reading.as_in_mxla_0_1 and self._reading.text_key is None and values.keys() != {"text"}:
            values = row_parts.in_usual_shape(values)
        turns = values.get("messages") or values.get("conversations")
        row = values  # `row_parts` reads its other keys, such as a history, reasoning and loss flags.
        is_pair = "prompt" in values and values.get("completion") not in (None, "", [])
        if (turns or is_pair) and not self._reading.as_in_mxla_0_1:
            row = row_parts.cleaned(values)
            if not row_parts.is_trained(row):
                return None
        if turns:
            if self._reading.pairs_apart:
                raise BadEntryError("T5 takes a `prompt` and a `completion`, not a conversation.")
            messages = as_messages(turns, self._reading.version)
            if not self._reading.as_in_mxla_0_1:
                messages = row_parts.whole_conversation(messages, row)
            return self._conversation(messages, row, first_trained=0)
        if is_pair:
            return self._pair(values["prompt"], values["completion"], row)
        if self._renamed_pair_keys & values.keys() and not values.keys() >= {"prompt", "completion"}:
            raise BadEntryError(f"data.columns finds only one of a prompt and a completion among {names[:30]}.")
        if (key := self._reading.keys[-1]) in values:
            return as_text(values[key], key)
        if has_content(names, self._reading.keys):  # It has an example's keys, but their values are empty.
            return None
        raise BadEntryError(no_key(names, self._reading.keys))

    @functools.cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._tokenizer)

    def _pair(self, prompt: Any, completion: Any, row: dict[str, Any]) -> Example | None:
        """Encodes a prompt and its completion: apart for T5, through the chat template if any, or else joined."""
        reading = self._reading
        has_template = self._tokenizer.description.get("chat_template")  # See `TokenizerDescription`.
        if not reading.as_in_mxla_0_1 and not reading.pairs_apart:
            prompt, completion = listed_turns(prompt), listed_turns(completion)
        if not reading.as_in_mxla_0_1 and (reading.pairs_apart or not has_template):
            template_inputs = Conversation.of([], *tools_and_variables(row))
            if template_inputs.tools or template_inputs.variables:
                raise BadEntryError("tools and template variables need a decoder with a chat template: remove them.")
        # Without a chat template, a row's history or reasoning would be lost, so `refuse_turns` refuses it.
        if reading.pairs_apart:
            row_parts.refuse_turns(row)
            return self._pair_for_t5(prompt, completion, row)
        if not isinstance(prompt, list) and not has_template:
            row_parts.refuse_turns(row)
            return self._joined_pair(prompt, completion, row)

        def messages_of(part: Any, role: str, key: str) -> list[dict[str, Any]]:
            if isinstance(part, list):
                return as_messages(part, reading.version)
            return [{"role": role, "content": as_text(part, key)}]

        asked = messages_of(prompt, "user", "prompt")
        answered = messages_of(completion, "assistant", "completion")
        if not reading.as_in_mxla_0_1:
            asked, answered = row_parts.whole_pair(asked, answered, row)
        return self._conversation(asked + answered, row, first_trained=len(asked))

    def _preference(self, values: dict[str, Any], names: list[str]) -> Example | None:
        """Encodes a prompt with each of its two answers, as TRL does. Returns None if an answer is empty.

        Plain texts get no chat template. All that follows the prompt counts, with the template's last line break.
        """
        if not values.keys() >= {"chosen", "rejected"}:
            raise BadEntryError(no_key(names, self._reading.keys))
        if any(map(values.get, IMAGE_KEYS)):
            raise BadEntryError("it names images, which DPO cannot read.")
        row = row_parts.cleaned(values)
        if not row.keys() >= {"chosen", "rejected"}:
            return None
        prompt, *answers = prompt_and_answers(row)
        row = {key: row[key] for key in (*KEYS_OF_A_CHAT, "chat_template_kwargs", "enable_thinking") if key in row}
        is_chat = isinstance(prompt, list) or isinstance(answers[0], list) or values.keys() & KEYS_OF_A_CHAT
        chosen, rejected = ((self._pair if is_chat else self._joined_pair)(prompt, answer, row) for answer in answers)
        if not (chosen and rejected):
            return None
        chosen, rejected = (Example(x.ids, [(x.trained[0][0], len(x.ids))]) for x in (chosen, rejected))
        return chosen._replace(rejected=rejected)

    def _pair_for_t5(self, prompt: Any, completion: Any, row: dict[str, Any]) -> Example:
        """Encodes the encoder's text and the decoder's, each closed by an end token."""
        if as_text(row.get("system"), "system"):
            raise BadEntryError("T5 takes no `system` text: put it into the prompt.")
        end = target_end(self._tokenizer)
        texts = [as_text(prompt, "prompt"), as_text(completion, "completion")]
        source, target = map(list, self._tokenizer.encode(texts))
        for ids in (source, target):
            if ids[-1:] != [end]:
                ids.append(end)
        return Example(source + target, [(len(source), len(source + target))])

    def _joined_pair(self, prompt: Any, completion: Any, row: dict[str, Any]) -> Example | None:
        """Encodes a prompt and its completion as one text without a template, with a loss on the completion."""
        if as_text(row.get("system"), "system"):
            raise BadEntryError("a `system` text needs a chat template: set --chat-template (data.chat_template).")
        prompt, completion = as_text(prompt, "prompt"), as_text(completion, "completion")
        spans = [(len(prompt), len(prompt + completion))]
        example = self._example(prompt + completion, spans, self._tokenizer.encode_spans, close=True)
        if example is None or example.ids[: len(self._start)] == self._start:
            return example
        shift = len(self._start)
        return Example(self._start + example.ids, [(start + shift, stop + shift) for start, stop in example.trained])

    def _conversation(self, messages: list[dict[str, Any]], row: dict[str, Any], first_trained: int) -> Example | None:
        """Encodes messages through the chat template, with a loss on the replies from index `first_trained` on."""
        tools = row.get("tools")
        text = as_text(row.get("system"), "system")
        system = row_parts.missing_system(messages, text, as_in_mxla_0_1=self._reading.as_in_mxla_0_1)
        messages = system + messages
        first_trained += len(system)
        replies = [message for message in messages[first_trained:] if message["role"] == "assistant"]
        if messages and not replies:
            roles = sorted({message["role"] for message in messages[first_trained:]})
            raise BadEntryError(f"there is no `assistant` message to train on, only {roles}.")
        if not any(reply.get(key) for reply in replies for key in self._reply_keys):
            return None
        # `closing` is the text with which the template ends a reply. If it has none, the end token is added.
        if not self._reading.as_in_mxla_0_1:
            conversation = Conversation.of(messages, *tools_and_variables(row))
            chat = self._chat.for_conversation(conversation)
            text, spans = chat.example(conversation, first_trained)
            return self._example(as_text(text, "messages"), spans, chat.encode, close=not chat.closing)
        if tools and isinstance(tools, str):
            tools = parse_object(f'{{"tools": {tools}}}')["tools"]
        elif not tools:
            tools = None
        text, spans = self._chat.replies(Conversation(messages, tools), first_trained)
        encode = self._tokenizer.encode_spans
        return self._example(as_text(text, "messages"), spans, encode, close=not self._chat.closing)

    def _example(
        self,
        text: str,
        spans: list[TextSpan],
        encode: Callable[[str, list[TextSpan]], tuple[list[int], list[TextSpan]]],
        *,
        close: bool,
    ) -> Example | None:
        """Encodes a text whose character `spans` have a loss. Returns None if no token would have one.

        `encode` tokenizes the text, and converts the spans from characters to tokens. `close` is for a text in which
        nothing would teach the model to stop: it is cut after the last reply, and the end token follows.
        """
        if not spans:
            return None
        ids, trained = encode(text[: spans[-1][1]] if close else text, spans)
        if close and self._reading.add_end and ids[-1:] != [self._tokenizer.end]:
            ids = [*ids, self._tokenizer.end]
            trained[-1] = (trained[-1][0], len(ids))
        edges = np.maximum.accumulate(np.ravel(trained)).reshape(-1, 2).tolist()  # One token can touch two spans.
        if not any(stop > max(start, 1) for start, stop in edges):  # The first token is never a label.
            return None
        return Example(ids, [(start, stop) for start, stop in edges])


@functools.lru_cache(256)
def _keys_among(names: tuple[str, ...], keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """Pairs each of the wanted `keys` that an entry has with the name by which the entry spells it."""
    return [(key, name) for key in keys if (name := find_key(names, key)) is not None]


@functools.lru_cache(256)
def _can_name_images(names: tuple[str, ...], keys: tuple[str, ...]) -> bool:
    """Whether an entry with these `names` is an example and has a key for images."""
    return bool({*names} & {*IMAGE_KEYS} and {key for key, _ in _keys_among(names, keys)} & {*EXAMPLE_KEYS})


def refuse_mixture(first: dict[bool, str]) -> None:
    """Refuses a source with both examples and plain text. `first` is as in `Encoded`."""
    if len(first) > 1:
        raise InputError(
            f"{first[True]} is a conversation, but {first[False]} is plain text. Give them as separate sources "
            "(repeat --data), or take only the text with --text-key (data.text_key)."
        )
