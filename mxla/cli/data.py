"""`mxla data prepare`, `merge`, `retrieve` and `show`."""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Make, join and look at token files.")
_Out = Annotated[str, Option(metavar="PREFIX", help="Writes PREFIX.bin, PREFIX.idx and PREFIX.mxla.json.")]


@app.command()
def prepare(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders, globs and fsspec addresses.")],
    out: _Out,
    tokenizer: Annotated[str, Option(metavar="T", help="`bytes`, a Hub name, a folder or a tokenizer's file.")],
    text_key: Annotated[
        str | None, Option(metavar="KEY", help="Key or column of the text.  [default: a conversation, else `text`]")
    ] = None,
    workers: Annotated[int | None, Option(min=1, metavar="N", help="Processes.  [default: one a core]")] = None,
    text_unit: Annotated[
        Literal["file", "paragraph", "line"], Option(help="What a document is in a text file.")
    ] = "file",
    quoted_fields: Annotated[bool, Option(help="In CSV and TSV, a field may stand in quotes.")] = True,
    skip_bad_lines: Annotated[bool, Option("--skip-bad-lines", help="Count a bad line and go on.")] = False,
    split_sentences: Annotated[
        bool,
        Option("--split-sentences", help="For BERT and T5. No start or end token is then added, unless asked for."),
    ] = False,
    add_start: Annotated[bool | None, Option(help="Begin a document with the tokenizer's start token, if any.")] = None,
    add_end: Annotated[bool | None, Option(help="End a document with the end token.")] = None,
    end_token: Annotated[str | None, Option(metavar="TOKEN", help="[default: the tokenizer's eos_token]")] = None,
    chat_template: Annotated[
        str | None, Option(metavar="FILE", help="A Jinja file, or `plain`.  [default: the tokenizer's]")
    ] = None,
    token_pattern: Annotated[str | None, Option(metavar="REGEX", help="How a tiktoken file splits text.")] = None,
) -> None:
    """Tokenize text or conversations into Megatron's token files. Run it again to go on after a stop.

    Of a folder with splits, only the train split is taken.
    """
    settings = {
        name: value for name, value in locals().items() if name not in ("inputs", "out", "workers", "split_sentences")
    }
    settings |= {name: not split_sentences for name in ("add_start", "add_end") if settings[name] is None}
    from mxla.data.store.conversion import prepare_files
    from mxla.monitoring.progress import showing_log

    start = time.monotonic()
    with showing_log():
        prefix, record = prepare_files(inputs, out, settings, workers, split_sentences=split_sentences)
    print(f"{prefix}.bin: {record.summary()} ({time.monotonic() - start:.1f} s)")


@app.command()
def merge(prefixes: Annotated[list[str], Argument(metavar="PREFIX...")], out: _Out) -> None:
    """Join token files, in the order given."""
    from mxla.data.store.conversion import merge_files
    from mxla.monitoring.progress import showing_log

    with showing_log():
        prefix, extent = merge_files(prefixes, out)
    print(f"{prefix}.bin: {extent.tokens:,} tokens in {extent.documents:,} documents")


@app.command()
def retrieve(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Text as `prepare` takes it, or token files.")],
    out: Annotated[str, Option(metavar="PREFIX", help="Writes the token files, and their neighbours beside them.")],
    tokenizer: Annotated[str, Option(metavar="T", help="RETRO's: `bytes`, a Hub name, a folder or a file.")],
    embedder: Annotated[str | None, Option(metavar="MODEL", help="A BERT model.  [default: the database's]")] = None,
    chunk: Annotated[int | None, Option(min=1, metavar="N", help="Tokens.  [default: 64, or the database's]")] = None,
    neighbours: Annotated[int, Option(min=1, max=1024, metavar="K", help="For each chunk.")] = 2,
    index: Annotated[
        str | None, Option(metavar="SPEC", help="For FAISS's index_factory.  [default: exact up to 200,000 chunks]")
    ] = None,
    database: Annotated[
        str | None, Option(metavar="PREFIX", help="Take the neighbours from this earlier --out, as for a test set.")
    ] = None,
    text_key: Annotated[str | None, Option(metavar="KEY", help="Key or column of the text.")] = None,
) -> None:
    """Find each chunk's nearest chunks in other documents, for RETRO."""
    options = {name: value for name, value in locals().items() if name not in ("inputs", "out")}
    from mxla.retrieval.database import find_neighbours

    start = time.monotonic()
    prefix, count = find_neighbours(inputs, out, **options)
    print(f"{prefix}: {neighbours} neighbours for each of {count:,} chunks ({time.monotonic() - start:.1f} s)")


@app.command()
def show(
    run: Annotated[Path, Argument(metavar="RUN")],
    step: Annotated[int, Option(min=1, metavar="N", help="A step of the run, from 1.")],
) -> None:
    """Print a step's batch as text, with the trained tokens marked."""
    from mxla.api.show import batch_as_text

    for text in batch_as_text(run, step):
        print(text)
