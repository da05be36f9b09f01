"""`mxla data`: the subcommands `prepare`, `merge`, `retrieve` and `show`.

`prepare` and `merge` are Megatron's `preprocess_data.py` and `merge_datasets.py`. A command's docstring and the `help`
of its options are what `--help` shows. A command imports the library inside its function, so that `--help` is quick.
"""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Create, merge and inspect tokenized datasets.")
_OutPrefix = Annotated[
    str, Option(metavar="PREFIX", help="Where to write the token files: PREFIX.bin, PREFIX.idx and PREFIX.mxla.json.")
]


@app.command()
def prepare(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders, globs or fsspec URLs to read.")],
    out: _OutPrefix,
    tokenizer: Annotated[
        str, Option(metavar="T", help="The tokenizer: `bytes`, a Hub name, a folder or a tokenizer file.")
    ],
    text_key: Annotated[
        str | None,
        Option(
            metavar="KEY",
            help="The JSON key or the column that holds the text.  [default: a conversation if any, else `text`]",
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="PART=NAME", help="The files' name for a part of an example, as in prompt=question. Repeatable."
        ),
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="Number of worker processes.  [default: one per CPU core]")
    ] = None,
    text_unit: Annotated[
        Literal["file", "paragraph", "line"], Option(help="What counts as one document in a plain text file.")
    ] = "file",
    quoted_fields: Annotated[bool, Option(help="Allow quoted fields in CSV and TSV files.")] = True,
    skip_bad_lines: Annotated[
        bool, Option("--skip-bad-lines", help="Skip and count lines that cannot be read, instead of stopping.")
    ] = False,
    split_sentences: Annotated[
        bool,
        Option(
            "--split-sentences",
            help="Split documents into sentences, for BERT and T5. Start and end tokens are then off by default.",
        ),
    ] = False,
    add_start: Annotated[
        bool | None, Option(help="Begin each document with the tokenizer's start (BOS) token, if it has one.")
    ] = None,
    add_end: Annotated[bool | None, Option(help="End each document with the end (EOS) token.")] = None,
    end_token: Annotated[
        str | None,
        Option(metavar="TOKEN", help="The token that ends a document.  [default: the tokenizer's eos_token]"),
    ] = None,
    chat_template: Annotated[
        str | None,
        Option(metavar="FILE", help="The chat template: a Jinja file, or `plain`.  [default: the tokenizer's]"),
    ] = None,
    token_pattern: Annotated[
        str | None, Option(metavar="REGEX", help="The pattern that splits text, if the tokenizer is a tiktoken file.")
    ] = None,
) -> None:
    """Tokenize text or conversations into Megatron's .bin and .idx files.

    If the command is interrupted, run it again to resume. From a folder with splits, only the train split is read.
    """
    from mxla.data.store.conversion import prepare_files
    from mxla.monitoring.progress import showing_log

    # The keys are fields of `DataConfig`, the `data` section of a run's settings.
    settings = {
        "tokenizer": tokenizer,
        "text_key": text_key,
        "columns": dict(text.partition("=")[::2] for text in column or ()),
        "text_unit": text_unit,
        "quoted_fields": quoted_fields,
        "skip_bad_lines": skip_bad_lines,
        "add_start": not split_sentences if add_start is None else add_start,
        "add_end": not split_sentences if add_end is None else add_end,
        "end_token": end_token,
        "chat_template": chat_template,
        "token_pattern": token_pattern,
    }
    start = time.monotonic()
    with showing_log():
        prefix, record = prepare_files(inputs, out, settings, workers, split_sentences=split_sentences)
    print(f"{prefix}.bin: {record.summary()} ({time.monotonic() - start:.1f} s)")


@app.command()
def merge(
    prefixes: Annotated[list[str], Argument(metavar="PREFIX...", help="The token files to merge.")], out: _OutPrefix
) -> None:
    """Concatenate token files, in the order given."""
    from mxla.data.store.conversion import merge_files
    from mxla.monitoring.progress import showing_log

    with showing_log():
        prefix, extent = merge_files(prefixes, out)
    print(f"{prefix}.bin: {extent.tokens:,} tokens in {extent.documents:,} documents")


@app.command()
def retrieve(
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...",
            help="Documents in a form that `prepare` reads, or token files. A text file is one document.",
        ),
    ],
    out: Annotated[str, Option(metavar="PREFIX", help="Where to write the token files and their neighbours.")],
    tokenizer: Annotated[
        str, Option(metavar="T", help="The RETRO model's tokenizer: `bytes`, a Hub name, a folder or a file.")
    ],
    embedder: Annotated[
        str | None,
        Option(metavar="MODEL", help="The BERT model that embeds the chunks. Required, except with --database."),
    ] = None,
    chunk: Annotated[
        int | None, Option(min=1, metavar="N", help="Tokens per chunk. Not with --database.  [default: 64]")
    ] = None,
    neighbours: Annotated[int, Option(min=1, max=1024, metavar="K", help="Neighbours to find for each chunk.")] = 2,
    index: Annotated[
        str | None,
        Option(metavar="SPEC", help="A FAISS index_factory string.  [default: exact search up to 200,000 chunks]"),
    ] = None,
    database: Annotated[
        str | None,
        Option(metavar="PREFIX", help="Take the neighbours from an earlier call's --out, as for a test set."),
    ] = None,
    text_key: Annotated[
        str | None, Option(metavar="KEY", help="The JSON key or the column that holds the text.")
    ] = None,
) -> None:
    """Prepare data for RETRO: find each chunk's nearest neighbours in other documents."""
    from mxla.retrieval.database import find_neighbours

    start = time.monotonic()
    prefix, count = find_neighbours(
        inputs,
        out,
        tokenizer=tokenizer,
        embedder=embedder,
        chunk=chunk,
        neighbours=neighbours,
        index=index,
        database=database,
        text_key=text_key,
    )
    print(f"{prefix}: {neighbours} neighbours for each of {count:,} chunks ({time.monotonic() - start:.1f} s)")


@app.command()
def show(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    step: Annotated[int, Option(min=1, metavar="N", help="The step to show. The first is 1.")],
) -> None:
    """Print the batch of a training step as text, and mark the tokens that count in the loss."""
    from mxla.api.show import batch_as_text

    for text in batch_as_text(run, step):
        print(text)
