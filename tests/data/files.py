"""Tokenizers and data files for the tests."""

import itertools
import json

import numpy as np
import tokenizers

from mxla.data.store.conversion import prepare_files
from mxla.data.store.indexed import IndexedWriter, open_indexed
from mxla.monitoring.progress import showing_log

TEXTS = ["one\ntwo", 'caf\u00e9 \u2028 ✓, "quoted"; and\ta tab', "  def f(x):\n\n\treturn 1234567", "007", "NA"]
SPECIAL = ["<|endoftext|>", "<s>", "<|im_start|>", "<|im_end|>"]


def save_words(folder, vocabulary, eos="<stop>"):
    """A tokenizer that would truncate and pad, as published ones often do."""
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.enable_truncation(2)
    inner.enable_padding(length=9)
    return save(inner, folder, eos_token=eos)


def save(inner, folder, **settings):
    folder.mkdir(exist_ok=True)
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def byte_pairs():
    inner = tokenizers.ByteLevelBPETokenizer()
    words = "user assistant system Hello there Fine thanks\n\n"
    inner.train_from_iterator([*TEXTS, words] * 2, 330, show_progress=False, special_tokens=SPECIAL)
    return inner


def as_lines(records):
    return "".join(json.dumps(x if isinstance(x, dict) else {"text": x}, ensure_ascii=False) + "\n" for x in records)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [str(folder / name) for name in files]


def documents(prefix):
    file = open_indexed(prefix)
    return [file.tokens[a:b].tolist() for a, b in itertools.pairwise(file.offsets(file.documents))]


def prepared(folder, files, *paths, **settings):
    """The documents of these files, as `mxla data prepare` writes them to `folder/.out/tokens`."""
    written = write(folder, files)
    inputs = [path if "://" in path else str(folder / path) for path in paths] or written
    with showing_log():
        prefix, _ = prepare_files(inputs, str(folder / ".out/tokens"), settings, None)
    return documents(prefix)


def token_file(prefix, sequences, dtype="<u2"):
    """A pair without a record, as Megatron writes it."""
    prefix.parent.mkdir(exist_ok=True)
    with IndexedWriter(prefix.parent, dtype) as writer:
        writer.add(np.concatenate(sequences), np.array(list(map(len, sequences))), np.ones(len(sequences), int), None)
        writer.finish(modes=False)
    for name in ("bin", "idx"):
        (prefix.parent / name).replace(f"{prefix}.{name}")
    for name in ("lengths", "documents", "modes"):
        (prefix.parent / name).unlink()
    return str(prefix)
