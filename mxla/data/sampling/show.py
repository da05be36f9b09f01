"""Renders the rows of a batch as text, with the tokens that have a loss marked.

It lets a user see what the model is trained on, as in `mxla data show`. A *row* is one sequence of a batch, which may
hold several packed examples.
"""

import itertools
import re

import numpy as np

from mxla.data.sampling.rows import Batch
from mxla.data.tokenizers.tokenizer import Tokenizer

LEGEND = "Trained tokens stand between ⟦ and ⟧."


def printable(text: str) -> str:
    """Escapes the control characters that a terminal would obey, except newlines and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def shortened(text: str, most: int) -> str:
    """Returns a text of more than `most` characters without its middle."""
    half = most // 2
    return text if len(text) <= most else f"{text[:half]} [...] {text[-half:]}"


def marked_documents(batch: Batch, row: int, tokenizer: Tokenizer) -> list[str]:
    """Decodes a decoder's row into one text for each example. A run of image placeholders is shown by its length."""
    texts = marked_runs(batch["tokens"][row], batch["labels"][row], batch["loss_mask"][row], tokenizer)
    return [re.sub(r"(<image> ?){2,}", lambda run: f"<image> x {run[0].count('<')} ", text) for text in texts]


def marked_runs(tokens: np.ndarray, labels: np.ndarray, loss_mask: np.ndarray, tokenizer: Tokenizer) -> list[str]:
    """Decodes a row into one text for each run of tokens in which every label is the next token.

    Where a label is not the next token, a new packed example begins. The padding at the row's end is left out.
    """
    # Padding is 0 in all three arrays.
    used = int(np.flatnonzero((tokens != 0) | (labels != 0) | (loss_mask != 0)).max(initial=-1)) + 1
    breaks = 1 + np.flatnonzero(labels[:used][:-1] != tokens[1:used])
    texts = []
    for start, stop in itertools.pairwise([0, *breaks, used]):
        if stop > start:
            texts.append(
                _marked([tokens[start], *labels[start:stop]], [False, *(loss_mask[start:stop] > 0)], tokenizer)
            )
    return texts


def _marked(ids: list[int], trained: list[bool], tokenizer: Tokenizer) -> str:
    """Decodes the ids, with brackets around each run of trained tokens.

    A run is decoded with the one before it, since a token's spaces and bytes can depend on its neighbours.
    """
    whole = tokenizer.decode(ids, special=True)
    parts = []
    done = 0  # Characters of `whole` that `parts` covers.
    previous_start = run_start = run_end = decoded_length = 0
    for is_trained, run in itertools.groupby(trained):
        previous_start, run_start = run_start, run_end
        run_end += len(list(run))
        # The run adds as many characters as the decoded text grows by when the run is included.
        before, after = (
            len(tokenizer.decode(ids[previous_start:place], special=True)) for place in (run_start, run_end)
        )
        decoded_length += after - before
        stop = len(whole) if run_end == len(ids) else max(decoded_length, done)
        parts.append(f"⟦{whole[done:stop]}⟧" if is_trained else whole[done:stop])
        done = stop
    return printable("".join(parts))
