"""Constrained decoding: which tokens may come next if the text is to match a grammar, by the library llguidance.

A grammar is written in llguidance's dialect of Lark, and its first rule is `start`. A *marker* is a special or added
token such as `<tool_call>`. It appears only where a grammar names it, and never within free text or a JSON string.
"""

import functools
import json
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from mxla.data.tokenizers.tokenizer import Tokenizer, any_of
from mxla.errors import InputError, import_extra
from mxla.inference.adjustments import mask_of

MAX_SCHEMA_CHARACTERS = 200_000
MAX_SCHEMA_DEPTH = 64  # Of the schema's own JSON, in which a nested property takes two levels.
_MAX_INTEGER = 2**53 - 1
_MAX_COMPILE_SECONDS = 2
# Compiles the grammar on standard input, within that CPU time and with a quarter of the usual stack.
_TRIAL = f"""
import resource, sys, threading
from llguidance import LLMatcher
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({_MAX_COMPILE_SECONDS}, {_MAX_COMPILE_SECONDS}))
threading.stack_size(2**21)
threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
"""
# At most one space between the parts of a value, or a model could write white space until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Matcher:
    """One sequence's place in a grammar. Only one thread may use it at a time."""

    def __init__(self, grammar: "Grammar", inner: Any, text_tokens: np.ndarray) -> None:
        self._grammar = grammar
        self._inner = inner
        self._text_tokens = text_tokens
        self._num_consumed = 0

    def allowed_after(self, tokens: Sequence[int]) -> tuple[np.ndarray, bool]:
        """Returns the mask of the tokens that may follow, and whether the text may end instead.

        `tokens` extend those of the last call. Raises `InputError` if the grammar has become too costly to follow, or
        needs a character that the tokenizer lacks.
        """
        self._inner.consume_tokens(list(tokens[self._num_consumed :]))
        self._num_consumed = len(tokens)
        allowed = np.frombuffer(self._inner.compute_bitmask(), np.uint32)[: len(self._text_tokens)] & self._text_tokens
        is_complete = self._inner.is_accepting()
        if self._inner.is_error() or not (is_complete or allowed.any()):
            self._grammar.require_spelling_after(tokens)
            raise InputError(f"The schema cannot be followed: {_reason(self._inner) or 'no token fits it.'}")
        return allowed, is_complete


class Grammar:
    """A compiled grammar, which any number of sequences may follow."""

    def __init__(self, inner: Any, vocabulary: "_Vocabulary") -> None:
        self._inner = inner
        self._vocabulary = vocabulary
        self._lock = threading.Lock()

    def start(self) -> Matcher:
        return Matcher(self, self._copy(), self._vocabulary.text_tokens)

    def after(self, tokens: list[int]) -> "Grammar":
        """Returns the grammar of what may follow these tokens."""
        inner = self._copy()
        if inner.try_consume_tokens(tokens) < len(tokens):
            raise InputError("The start of the reply does not fit the schema, which allows no line break in JSON.")
        return Grammar(inner, self._vocabulary)

    def require_spelling_after(self, tokens: Sequence[int]) -> None:
        """Raises `InputError` if the text that must follow these tokens has a character that no token has."""
        inner = self._copy()
        inner.try_consume_tokens(list(tokens))
        forced = re.sub(rb"\xff\[\d+\]", b"", inner.compute_ff_bytes())  # This is how llguidance writes a marker.
        if missing := self._vocabulary.missing_characters(forced.decode(errors="ignore")):
            raise InputError(
                f"The schema needs {missing[0]!r}, which this model's tokenizer cannot write: "
                "use a schema without that character, or another model."
            )

    def _copy(self) -> Any:
        with self._lock:
            return self._inner.deep_copy()


class Grammars:
    """Writes and compiles grammars for one tokenizer, and a model with `vocabulary` logits."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        added = {name: index for name, index in tokenizer.whole_tokens.items() if name[0] in "<[" and name[1:]}
        self._markers = {name: index for name, index in (added | tokenizer.special).items() if index < vocabulary}
        self._lock = threading.Lock()
        self.compile = functools.lru_cache(32)(self._compile)

    def pieces(self, text: str) -> list[str]:
        """Splits a text into its markers and the runs between them."""
        return list(filter(None, re.split(f"({any_of(self._markers)})", text)))

    def is_marker(self, text: str) -> bool:
        return text in self._markers

    def literal(self, text: str) -> str:
        """Returns the expression that matches just this text."""
        pieces = self.pieces(text) or [""]
        return " ".join(
            f"<[{self._markers[x]}]>" if x in self._markers else json.dumps(x, ensure_ascii=False) for x in pieces
        )

    def after(self, grammar: Grammar, text: str) -> Grammar:
        """Returns the grammar of what may follow this text."""
        return grammar.after(self._tokens[0].greedy_tokenize(text))

    def _compile(self, lark: str) -> Grammar:
        """Compiles a grammar, or raises `InputError`. Other threads run meanwhile."""
        library = _library()
        _require_quick_compilation(lark)
        with self._lock:
            tokens, vocabulary = self._tokens
        inner = library.LLMatcher(tokens, lark, log_level=0, limits=library.LLParserLimits(verbose_errors=False))
        if inner.is_error():
            raise InputError(f"The schema cannot be used: {_reason(inner)}")
        grammar = Grammar(inner, vocabulary)
        grammar.start().allowed_after([])
        return grammar

    @functools.cached_property
    def _tokens(self) -> tuple[Any, "_Vocabulary"]:
        """The vocabulary in llguidance's form, and in ours."""
        library = _library()
        vocabulary = _Vocabulary(self._tokenizer, self._vocabulary, set(self._markers.values()))
        return library.LLTokenizer(library.TokenizerWrapper(vocabulary)), vocabulary


def json_expression(schema: Any) -> str:
    """Returns the expression that matches the JSON of a schema's values. Refuses a schema that is past the limits."""
    if not isinstance(schema, dict):
        raise InputError('A schema is a JSON object, such as {"type": "object"}.')
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        values = (value for x in level for value in (x.values() if isinstance(x, dict) else x))
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise InputError(f"The schema is nested more than {MAX_SCHEMA_DEPTH} levels deep, which is the limit.")
    text = json.dumps(schema | {"x-guidance": _JSON_STYLE})
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"The schema has more than {MAX_SCHEMA_CHARACTERS:,} characters, which is the limit.")
    return f"%json {json.dumps(json.loads(text, object_hook=_with_exact_integers))}"


def _with_exact_integers(part: dict[str, Any]) -> dict[str, Any]:
    """Narrows wide bounds to the integers that llguidance's floats hold exactly, and refuses any other beyond those."""
    for key, value in part.items():
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, int) and abs(number) > _MAX_INTEGER:
                if key not in (("maximum", "exclusiveMaximum") if number > 0 else ("minimum", "exclusiveMinimum")):
                    raise InputError(f"The schema's {key[:40]} is beyond {_MAX_INTEGER}, which is the limit.")
                part[key] = _MAX_INTEGER if number > 0 else -_MAX_INTEGER
    return part


class _Vocabulary:
    """What llguidance asks of a tokenizer. Its end token is one past the model's, since each request has its own."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, markers: set[int]) -> None:
        self._tokenizer = tokenizer
        known = range(min(size, tokenizer.size))
        self.tokens = [*map(tokenizer.token_bytes, known), *[b""] * (size - len(known)), b"<end>"]
        self.eos_token_id = size
        self.special_token_ids = [*markers, size]
        self._ids = {text: index for index, text in enumerate(self.tokens[:size]) if text and index not in markers}
        # The mask of all that a grammar may allow.
        self.text_tokens = mask_of([index for index, text in enumerate(self.tokens[:size]) if text], size)

    def missing_characters(self, text: str) -> list[str]:
        """Returns the text's characters that are in no token, and cannot be written byte by byte either."""

        def is_known(character: bytes) -> bool:
            return all(bytes([x]) in self._ids for x in character) or any(character in token for token in self._ids)

        return [character for character in dict.fromkeys(text) if not is_known(character.encode())]

    def __call__(self, text: bytes) -> list[int]:
        """Encodes text that a grammar forces: as the tokenizer would, or else by the longest tokens."""
        anchor, ids = self._tokenizer.encode(["\n", "\n" + text.decode()])
        ids = list(ids[len(anchor) :])
        is_text = all(index < self.eos_token_id and self.tokens[index] in self._ids for index in ids)
        if is_text and b"".join(self.tokens[index] for index in ids) == text:
            return ids
        ids = []
        while length := next((n for n in range(min(len(text), 64), 0, -1) if text[:n] in self._ids), 0):
            ids.append(self._ids[text[:length]])
            text = text[length:]
        return ids


def _require_quick_compilation(lark: str) -> None:
    """Tries the compiler in another process. A short schema can take it hours or overflow its stack."""
    trial = subprocess.run([sys.executable, "-P", "-c", _TRIAL], input=lark.encode(), capture_output=True, check=False)
    if trial.returncode < 0:
        raise InputError(
            f"The schema is too complex: it nests too deeply, or it takes over {_MAX_COMPILE_SECONDS} s to compile."
        )


def _library() -> Any:
    return import_extra("llguidance", "serve", "A schema")


def _reason(matcher: Any) -> str:
    """Returns llguidance's error without its place in the grammar, which the user has not written."""
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error()).partition("\n")[0][:300]
