"""What a notebook shows and survives, and the notebooks themselves in a real kernel."""

import gc
import math
import signal
from pathlib import Path
from xml.etree import ElementTree

import jax
import nbclient
import nbformat
import pytest

import mxla
from mxla.errors import Stopped
from tests.support import assert_identical, exhaustive, small, trainer_on, whole_state

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("[1-4]-*.ipynb"))  # The others need published models.


def cells_of(html):
    rows = ElementTree.fromstring(f"<body>{html}</body>").iter("tr")
    return [[cell.text for cell in row] for row in rows]


def test_a_config_and_a_plan_are_tables():
    rows = cells_of(mxla.Config.load("tiny", {"data.paths": "<b>&"})._repr_html_())
    assert (
        rows.index(["data.paths", "['<b>&']"]) < rows.index(["Setting", "Value"], 1) < rows.index(["train.seed", "0"])
    )
    plan = mxla.plan("llama3-70b", gpus="64xH100", overrides={"parallel": {"fsdp": 8, "tensor": 8}})
    header, best, *_ = cells_of(html := plan._repr_html_())
    assert (
        dict(zip(header, best, strict=True))["tensor"] == "8"
        and "70,553,706,496 parameters" in html
        and "mxla train" in html
    )
    found = {row["array"]: row for row in plan.shardings()}
    up = found["layers.0-79.mlp.up.weight"]
    assert (up["axes"], up["on a GPU"]) == ((None, "fsdp", None, "tensor"), (80, 1024, 2, 3584))
    assert sum(math.prod(row["shape"]) for row in found.values()) >= plan["parameters"]
    assert sum(row["MiB"] for row in found.values()) == pytest.approx(4 * plan["parameters"] / 64 / 2**20, rel=0.01)


def test_an_interrupt_leaves_a_run_to_look_at_and_frees_its_memory(corpus, tmp_path, monkeypatch):
    def interrupted(self, step=mxla.Trainer.step):
        if self.steps_done == 3:
            signal.raise_signal(signal.SIGINT)
        return step(self)

    monkeypatch.setattr(mxla.Trainer, "step", interrupted)
    gc.collect()
    before = sum(x.nbytes for x in jax.live_arrays())
    with pytest.raises(Stopped) as kept:
        mxla.train(small({"data.paths": corpus}), out=tmp_path / "<a>")
    assert sum(x.nbytes for x in jax.live_arrays()) - before < 50_000 and kept.value._render_traceback_()
    run = mxla.Run(tmp_path / "<a>")
    assert ["step", "4 of 10"] in cells_of(run._repr_html_())
    run.plot().save(tmp_path / "a.svg")
    (line,) = ElementTree.parse(tmp_path / "a.svg").iterfind(".//{*}polyline")
    heights = [-float(point.split(",")[1]) for point in line.get("points").split()]
    assert sorted(range(4), key=heights.__getitem__) == sorted(range(4), key=lambda n: run.metrics[n]["loss"])
    with pytest.raises(mxla.InputError, match=r"no value of los\. They have: step, "):
        run.plot(metric="los")


def test_an_interrupt_within_a_step_leaves_the_trainer_whole(monkeypatch):
    whole, cut = trainer_on(small()), trainer_on(small())
    compiled = cut.compiled_step()
    monkeypatch.setattr(cut, "compiled_step", lambda: lambda *x: [compiled(*x), signal.raise_signal(signal.SIGINT)][0])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    with pytest.raises(KeyboardInterrupt):
        cut.step()
    signal.signal(signal.SIGINT, before)
    monkeypatch.undo()
    assert [whole.step()["step"], whole.step()["step"]] == [1, cut.step()["step"]]
    assert_identical(whole_state(cut), whole_state(whole))


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [exhaustive(path) if "moe-and-hybrid" in path.stem else path for path in NOTEBOOKS], ids=lambda x: x.stem
)
def test_a_notebook_runs_and_its_cells_run_again(path, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=1")  # They train for longer than they compile.
    book = nbformat.read(path, 4)
    code = [cell for cell in book.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code)
    book.cells = [*code, *(nbformat.v4.new_code_cell(cell.source) for cell in code)]
    nbclient.NotebookClient(book, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    for cell in code:
        shown = [kind for output in cell.outputs for kind in output.get("data", ()) if kind != "text/plain"]
        assert "image/svg+xml" in shown or not ("mxla.train(" in cell.source or ".plot(" in cell.source)
        assert cell.outputs


def test_a_finished_run_stands_for_its_folder_and_slips_are_explained(corpus, tmp_path, capsys):
    config = small({"data.paths": corpus, "train.steps": 2})
    run = mxla.train(config, out=tmp_path / "a", overrides=None)
    assert mxla.load_model(run).config.model == run.config.model
    assert '"dtype": "bfloat16"' in (run.export(tmp_path / "hf", dtype=jax.numpy.bfloat16) / "config.json").read_text()
    mxla.train(config, out=run)
    assert "not changed by" not in capsys.readouterr().err
    mxla.train(config, out=run, overrides={"optimizer.lr": 0.5})
    assert "not changed by optimizer.lr" in capsys.readouterr().err
    for slip, message in [
        (lambda: mxla.train(config, model="tiny-moe", out=tmp_path / "b"), "would replace tiny-moe"),
        (lambda: mxla.plan("tiny", model="tiny-moe", gpus="8xH100"), "would replace tiny-moe"),
        (lambda: mxla.train(model=config, out=tmp_path / "b"), "not a Config"),
        (lambda: mxla.train({"train.steps": 2}, out=tmp_path / "b"), "not a dict"),
        (lambda: mxla.check(Path), "not a type"),
        (lambda: run.plot("eval_loss"), r"plot\(metric="),
        (lambda: run.plot().save(tmp_path / "a.png"), "saved as SVG"),
        (lambda: run.generate(["a", "b"]), "one string"),
    ]:
        with pytest.raises(mxla.InputError, match=message):
            slip()
