"""The commands and programs that the manual shows: all are parsed, and those that a CPU can run are run."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pyarrow
import pytest
import typer.main

import mxla
from mxla.cli.main import app
from tests.data.files import as_lines
from tests.megatron.jobs import TINY

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")))}
SHORT = "train.steps=3 train.seq_len=128 train.batch_size=2 eval.batches=1 log.every=1"
NEEDS_GPUS = r"mxla train --model \S+\db "
NEEDS_MORE = (
    rf"{NEEDS_GPUS}|^pip |^make |^\.ci/run|^python -m |TEXT_MODEL|runs/align|resume_step|examples/shapes|runs/shapes"
)
NEEDS_MORE += "|runs/rl"  # The post-training guide has the same command.
NEEDS_MORE += r"|run\.yaml| wide\b|eval final"  # test_recipe.py runs the pretraining guide.
# CI runs the tutorial, and those of the README's commands that do not repeat it. The other pages are exhaustive.
BEFORE = {
    "api.md": "mxla train --model tiny --out runs/a",
    "monitoring.md": "mxla train --model tiny --out runs/a",
    "moe.md": "mxla train --model tiny --out runs/dense",
    "data.md": "mxla data prepare corpus --out tokens/books --tokenizer openai-community/gpt2",
}


def steps(page):
    """Each is a language and a command or program. A block with no language shows a form, not an example."""
    for language, text in re.findall(r"^```(sh|python)\n(.*?)^```", PAGES[page].read_text(), re.M | re.S):
        lines = re.findall(r"^cat .*?^END$|^[^#\n][^\n]*", text.replace("\\\n", ""), re.M | re.S)
        for step in lines if language == "sh" else [text]:
            yield language, re.sub(r" +# .*", "", step) if language == "sh" else step


def parse(words):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    given = command.make_context(command.name, list(words)).params
    if command.name == "launch":
        parse(words[words.index("--") + 1 :])
    elif command.name in ("train", "plan"):
        settings = [word for word in given["settings"] or [] if not word.endswith(".yaml")]
        data = {"data.paths": list(given["data"])} if given.get("data") else {}
        data |= {"checkpoint.start_from": given["start_from"]} if given.get("start_from") else {}
        config = mxla.Config.load(given["model"] or "gpt2-124m", data).override(settings)
        if re.search(NEEDS_GPUS, f"mxla train {shlex.join(words)}"):
            assert mxla.plan(config, gpus="64xH100")["layouts"][0]["fits"]


@pytest.mark.parametrize("page", PAGES)
def test_a_page_names_only_what_exists(page):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    text = PAGES[page].read_text()
    for language, step in steps(page):
        if language == "python":
            compile(step, page, "exec")
        elif "mxla" in (words := shlex.split(step)) and "TEXT_MODEL" not in step and "runs/align" not in step:
            parse(words[words.index("mxla") + 1 :])
    assert {x for names in re.findall(r"pip install '\S+\[(\S+)\]'", text) for x in names.split(",")} <= extras.keys()
    for target in re.findall(r"(?:^|`)make ([\w-]+)", text, re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        file = PAGES[page].parent / (link or page)
        assert file.exists(), link
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (link, anchor)


def users_files(folder):
    for name in ("corpus", "web"):
        (folder / name).mkdir()
    texts = [" ".join(f"{n} times {m} is {n * m}." for m in range(25)) for n in range(150)]
    for n, text in enumerate(texts):
        (folder / "corpus" / f"{n}.txt").write_text(text)
    with pyarrow.output_stream(folder / "web" / "a.jsonl.zst") as file:
        file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    pairs = "".join(json.dumps({"prompt": f"Twice {n}?", "completion": f"{2 * n}."}) + "\n" for n in range(200))
    for name in ("chat.jsonl", "pairs.jsonl"):
        (folder / name).write_text(pairs)
    preferences = [{"prompt": f"Twice {n}?", "chosen": f"{2 * n}.", "rejected": "No."} for n in range(50)]
    (folder / "preferences.jsonl").write_text(as_lines(preferences))
    (folder / "sums.jsonl").write_text(as_lines({"prompt": f"{n} + 1 =", "answer": n + 1} for n in range(50)))
    (folder / "examples").symlink_to(ROOT / "examples")


@contextlib.contextmanager
def serving(command, port):
    with subprocess.Popen([*shlex.split(command), "--port", port]) as server:
        try:
            while subprocess.run(["curl", "-sf", f"http://127.0.0.1:{port}/health"], check=False).returncode:
                assert server.poll() is None
                time.sleep(1)
            yield
        finally:
            server.terminate()


def shortened(command):
    """Cuts a training command down to three steps, unless it sets its own sequence length."""
    if " train " in command and "train.seq_len" not in command:
        command += f" {SHORT}"
    if "--model gpt2-124m" in command:  # Its preset's microbatch exceeds the shortened batch.
        command += " train.micro_batch_size=2"
    if "objective=grpo" in command:
        command += " grpo.group_size=2 grpo.max_new_tokens=4"
    if "JAX_NUM_CPU_DEVICES=8" in command:  # Its data-parallel ranks outnumber the shortened batch's rows.
        command += " train.batch_size=8"
    # Stopping before the last step leaves the next command something to resume.
    return re.sub(r"train\.stop_every=\d+", "train.stop_every=2", command)


def runnable_examples():
    """Yields a test case for each page that has commands which a CPU can run: the page and its steps."""
    for page in PAGES:
        runnable = [
            (language, step)
            for language, step in steps(page)
            if language == "python" or not re.search(NEEDS_MORE, step)
        ]
        if all(re.search(NEEDS_MORE, step) for _, step in runnable):
            continue
        yield pytest.param(page, runnable, id=page, marks=() if page == "README.md" else pytest.mark.exhaustive)


@pytest.mark.published
@pytest.mark.parametrize(("page", "examples"), list(runnable_examples()))
def test_a_pages_examples_run(page, examples, tmp_path, monkeypatch):
    """In an empty folder but for a user's files, with each training command cut short."""
    users_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("MEGATRON_FLAGS", " ".join(TINY.split()))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    program = []
    with contextlib.ExitStack() as stack:
        for language, step in [("sh", BEFORE.get(page, ":")), *examples]:
            step = step.replace("127.0.0.1:8000", f"127.0.0.1:{port}").replace("curl ", "curl --fail-with-body ")
            if language == "python":
                program.append(step)
            elif step.startswith("mxla serve"):
                stack.enter_context(serving(step, port))
            else:
                assert subprocess.run(["bash", "-c", shortened(step)], check=False).returncode == 0, step
        if program:
            Path("example.py").write_text("\n".join(["import mxla", *program]))
            assert subprocess.run([sys.executable, "example.py"], check=False).returncode == 0
