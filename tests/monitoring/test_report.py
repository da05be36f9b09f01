"""The report, and the other places that metrics go."""

import html.parser
import json
import shutil
import struct
import subprocess
import sys
from unittest import mock

import pytest
from tensorboardX.proto.event_pb2 import Event

import mxla
from mxla.api.report import report_of
from mxla.checkpoint.run_folder import run_lock
from mxla.cluster.process_group import ProcessGroup
from mxla.monitoring.advice import advice, seconds_by_cause
from mxla.monitoring.charts import HEIGHT, chart
from mxla.monitoring.event_log import EventLog, read_events
from tests.support import mesh, small

HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that has started twice, and the stand-in for wandb that it reported to."""
    out, wandb = tmp_path_factory.mktemp("runs") / "<b>run", mock.Mock()
    log = {"profile_steps": "3-4", "tensorboard": True, "wandb": "trials"}
    config = small(
        {"model": {"layers": 1, "moe.experts": 4}, "data.paths": "mock", "log": log, "eval.batches": 1}, mesh(data=2)
    )
    with mock.patch.dict(sys.modules, wandb=wandb):
        mxla.train(config, out=out, overrides={"train.steps": 5})
        return mxla.train(config, out=out), wandb


def test_the_command_prints_the_state_and_writes_a_page_in_which_text_stays_text(trained, tmp_path):
    run = shutil.copytree(trained[0].path, tmp_path / "<b>run")
    EventLog(run).append("straggler", 9, HOSTILE)
    done = subprocess.run([sys.executable, "-m", "mxla", "report", run], capture_output=True, text=True, check=True)
    facts = {line[:18].strip(): line[18:] for line in done.stdout.splitlines()}
    assert (facts["state"], facts["step"], facts["restarts"], facts["checkpoints"]) == (
        "complete",
        "10 of 10",
        "1",
        "5, 10",
    )
    assert "\x1b" not in done.stdout

    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((run / "report.html").read_text())
    assert not {"img", "b", "script", "link"} & {name for name, _ in tags}
    assert not {"src", "href"} & {name for _, attributes in tags for name, _ in attributes}
    wanted = "Loss", "Gradient norm", "Learning rate", "Tokens a second", "Expert load", "compile", "idle", "xla"
    assert {HOSTILE, "<b>run", *wanted} <= set(texts)


def test_a_live_a_killed_and_an_empty_run_are_reported(trained, tmp_path):
    run = shutil.copytree(trained[0].path, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/10")
    for name in ("metrics.jsonl", "events.jsonl"):
        (run / name).write_bytes((run / name).read_bytes()[:-20])
    with run_lock(run, ProcessGroup()):
        assert report_of(run).facts["state"] == "running"
    assert "without notice" in report_of(run).facts["state"]
    EventLog(run).append("fault", 9, "no luck")
    assert report_of(run).facts["state"] == "failed: no luck"
    (run / "metrics.jsonl").unlink()
    (run / "events.jsonl").unlink()
    assert "No step has been logged yet" in report_of(run).page()


def test_a_profile_has_blocks_by_name_and_accounts_for_its_time(trained):
    (event,) = [event for event in read_events(trained[0].path) if event["kind"] == "profile"]
    (seconds,) = event["ranks"]
    assert seconds["compute"] > 0 and seconds["exposed communication"] > 0 and min(seconds.values()) >= 0
    (trace,) = (trained[0].path / "profiles/from-step-3/rank-0").rglob("*.xplane.pb")
    assert b"/Attention/" in trace.read_bytes() and b"/Moe/" in trace.read_bytes()


def test_tensorboard_and_wandb_get_the_rows_of_both_starts(trained):
    (run, wandb), found = trained, {}
    for path in sorted((run.path / "tensorboard").iterdir()):
        data = path.read_bytes()
        while data:  # Each record has its length, and a checksum after both.
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    sent = [call.args[0] for call in wandb.init().log.call_args_list]
    for row, logged in zip(run.metrics, sent, strict=True):
        assert found["loss", row["step"]] == row["loss"] == logged["loss"] and logged["step"] == row["step"]
        assert found["expert_load/0", row["step"]] == pytest.approx(row["expert_load"][0])
    first, second = (call.kwargs for call in wandb.init.call_args_list[:2])
    assert first["id"] == second["id"] and first["project"] == "trials" and json.dumps(first["config"])


def test_a_missing_extra_is_named_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(mxla.InputError, match=r"pip install 'mxla\[wandb\]'"):
        mxla.train(small({"log.wandb": "trials"}), data="mock", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("row", "start", "said"),
    [
        ({}, {}, None),
        ({}, {"kernels": {"moe": {"backend": "xla", "reason": "no Hopper", "slow": True}}}, "moe kernel is xla"),
        ({}, {"microbatch_tokens": 512}, "only 512 tokens"),
        ({"live_fraction": 0.3}, {}, "Only 30%"),
        ({}, {"bubble": 0.27}, "idles for 27%"),
        ({"data_wait_seconds": 1}, {}, "50% of the time goes on waiting for data"),
        ({"save_seconds": 3}, {}, "75% of the time goes on checkpoints"),
    ],
)
def test_each_cause_of_low_speed_gets_its_own_advice(row, start, said):
    rows = [{"step": 1, "device_seconds": 1, "live_fraction": 1} | row]
    found = list(advice(rows, [{"kind": "start", "gpu": True, "microbatch_tokens": 8192} | start]))
    assert len(found) == bool(said) and all(said in text for text in found)


def test_a_long_runs_chart_is_small_and_keeps_its_spike():
    rows = [{"step": step, "loss": None if step == 7 else 10 if step == 54_321 else 2} for step in range(1, 100_001)]
    (line,) = chart("Loss", rows, {"loss": "training", "eval_loss": "validation"}).lines.values()
    assert len(line) <= 600 and {y for _, y in line} == {0, HEIGHT}


def test_late_rows_weigh_what_their_steps_do():
    rows = [{"step": 50_000 + 10 * n, "device_seconds": 1, "save_seconds": 2 * (n == 0)} for n in range(100)]
    assert seconds_by_cause(rows)["checkpoints"] == pytest.approx(0.02)
