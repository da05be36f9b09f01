"""Rows of a batch as text, with the trained tokens marked."""

import itertools
import re

import numpy as np

from mxla.data.sampling.rows import Batch
from mxla.data.tokenizers.tokenizer import Tokenizer

LEGEND = "Trained tokens stand between ⟦ and ⟧."


def printable(text: str) -> str:
    """Escapes what a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def marked_documents(batch: Batch, row: int, tokenizer: Tokenizer) -> list[str]:
    """One text for each run of tokens in which every label is the next token. Padding is left out."""
    tokens, labels, live = (batch[name][row] for name in ("tokens", "labels", "loss_mask"))
    if "neighbours" in batch:  # Padding stands within the row, after a document's last token.
        tokens, labels, live = (x[live > 0] for x in (tokens, labels, live))
    if "token_types" in batch:
        return [_with_gaps(tokens[~batch["padding"][row]].tolist(), labels, live, tokenizer)]
    used = int(np.flatnonzero((tokens != 0) | (labels != 0) | (live != 0)).max(initial=-1)) + 1
    breaks = 1 + np.flatnonzero(labels[:used][:-1] != tokens[1:used])
    spans = list(itertools.pairwise([0, *breaks, used]))
    texts = [_marked([tokens[a], *labels[a:b]], [False, *(live[a:b] > 0)], tokenizer) for a, b in spans if b > a]
    if "encoder_tokens" in batch:
        source = batch["encoder_tokens"][row][~batch["encoder_padding"][row]]
        return [f"{printable(tokenizer.decode(source.tolist(), special=True))}\n--- decoder\n{texts[0]}"]
    return [re.sub(r"(<image> ?){2,}", lambda run: f"<image> x {run[0].count('<')} ", x) for x in texts]


def _with_gaps(tokens: list[int], labels: np.ndarray, live: np.ndarray, tokenizer: Tokenizer) -> str:
    """BERT's: each masked run as it is given, and what it hides."""
    parts = []
    for masked, run in itertools.groupby(range(len(tokens)), lambda place: live[place] > 0):
        places = list(run)
        given, hidden = (tokenizer.decode([int(x[n]) for n in places], special=True) for x in (tokens, labels))
        parts.append(f"{given}⟦{hidden}⟧" if masked else given)
    return printable((" " if tokenizer.vocabulary else "").join(parts))


def _marked(ids: list[int], trained: list[bool], tokenizer: Tokenizer) -> str:
    """A run is decoded with the one before it, since a token's spaces and bytes can depend on its neighbours."""
    whole, parts, done = tokenizer.decode(ids, special=True), [], 0
    previous = start = end = length = 0
    for live, run in itertools.groupby(trained):
        previous, start, end = start, end, end + len(list(run))
        before, after = (len(tokenizer.decode(ids[previous:place], special=True)) for place in (start, end))
        length += after - before
        stop = len(whole) if end == len(ids) else max(length, done)
        parts.append(f"⟦{whole[done:stop]}⟧" if live else whole[done:stop])
        done = stop
    return printable("".join(parts))
