"""Data on its way through a run."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import mxla
from mxla import InputError, Trainer
from mxla.api.show import batch_as_text
from mxla.data.sampling.datasets import Datasets
from tests.data.files import as_lines, write
from tests.support import assert_close, mesh, raw_gradients, small, trainer_on, weights

ONE_OF_TWO = """
import json, sys, jax
jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would listen beyond loopback.
jax.distributed.initialize(
    sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1]
)
from mxla.data.sampling.datasets import Datasets
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.models.table import sample_builder
from mxla.training.batch_sources import FileBatches
from mxla.training.resume import Counters
from mxla.training.train_step import TrainStep
from tests.support import mesh, small
config = small(mesh(data=2, tensor=2), {"data.paths": "mock", "train": {"batch_size": 8, "micro_batch_size": 2}})
data, asked = Datasets(sample_builder(config), Tokenizer(), 80), []
whole, read = data.batch(range(8, 16))["tokens"].reshape(2, 4, -1), data.batch
data.batch = lambda indices: (asked.append(list(indices)), read(asked[-1]))[1]
tokens = FileBatches(data, TrainStep(config, jax.devices())).next_inputs(Counters(samples=8), {}).inputs["tokens"]
assert all((shard.data == whole[shard.index]).all() for shard in tokens.addressable_shards)
print(json.dumps(asked[0]))
"""


def test_each_process_reads_only_its_own_rows():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    processes = [
        subprocess.Popen([sys.executable, "-c", ONE_OF_TWO, address, rank], stdout=subprocess.PIPE, env=environment)
        for rank in "01"
    ]
    rows = [json.loads(process.communicate(timeout=300)[0].splitlines()[-1]) for process in processes]
    assert rows == [[8, 9, 12, 13], [10, 11, 14, 15]]


def test_the_loader_feeds_the_step_what_the_data_holds_and_logs_the_live_share(corpus, tmp_path):
    config = small(mesh(data=2, fsdp=2), {"data": {"paths": corpus, "packing": False}, "train.micro_batch_size": 2})
    run = mxla.train(config, out=tmp_path, overrides={"train.steps": 3})
    trainer = Trainer(run.config, out=tmp_path)
    batches = [trainer.datasets.batch(range(24 * n, 24 * (n + 1))) for n in range(3)]
    by_hand = Trainer(config, batches=batches)
    for row, batch in zip(run.metrics, batches, strict=True):
        assert row["loss"] == float(by_hand.step()["loss"])
        assert row["live_fraction"] == pytest.approx(batch["loss_mask"].mean()) and row["live_fraction"] < 0.9
    assert_close(weights(trainer), weights(by_hand), 0)


def test_a_slowed_loader_is_blamed_on_the_data(corpus, tmp_path, monkeypatch):
    read = Datasets.batch
    monkeypatch.setattr(Datasets, "batch", lambda *arguments: (time.sleep(1), read(*arguments))[1])
    rows = mxla.train(small({"train.steps": 6, "log.every": 3}), data=corpus, out=tmp_path).metrics
    assert rows[-1]["data_wait_seconds"] > rows[-1]["step_seconds"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["rotary", "learned"])
def test_packed_examples_give_the_gradients_of_padded_ones_unless_they_are_not_isolated(positions, tmp_path):
    paths = write(tmp_path, {"a.jsonl": as_lines({"prompt": f"{n}?", "completion": "ab" * n} for n in range(1, 9))})

    def gradients(**data):
        data |= {"paths": paths, "validation_fraction": 0}
        config = small({"data": data, "train": {"seq_len": 80, "batch_size": 8}, "model.positions": positions})
        found = Trainer(config).datasets
        batch = found.batch(range(8))
        batch["loss_mask"][found._per_epoch[0] :] = 0
        return raw_gradients(config, batch)

    padded = gradients(packing=False)
    assert_close(gradients(), padded, 2e-5)
    assert abs(gradients(isolate_documents=False)["loss"] - padded["loss"]) > 1e-3


def test_megatrons_order_resumes_unless_it_would_be_reshuffled(corpus, tmp_path):
    config = small({"data": {"paths": corpus, "order": "megatron"}, "train.steps": 4})
    whole = mxla.train(config, out=tmp_path / "whole")
    mxla.train(config, out=tmp_path / "parts", overrides={"train.steps": 2, "data.samples": 96})
    with pytest.raises(InputError, match=r"shuffled for 96 samples .* 240 would reshuffle"):
        mxla.train(config, out=tmp_path / "parts", overrides={"train.steps": 10})
    parts = mxla.train(config, out=tmp_path / "parts")
    assert [row["loss"] for row in parts.metrics] == [row["loss"] for row in whole.metrics]


@pytest.mark.parametrize("tokens", [2**31, 2**32, 2**45])
def test_counters_are_saved_and_resumed_past_32_bits(tokens, corpus, tmp_path):
    config = small({"data.paths": corpus})
    first = Trainer(config, out=tmp_path)
    first.counters = first.counters._replace(samples=tokens - 30, tokens=tokens - 500)
    first.step()
    first.save()
    wanted = first.datasets.batch(range(tokens - 6, tokens + 18))
    second, by_hand = Trainer(config, out=tmp_path), trainer_on(config, wanted, out=tmp_path)
    result = second.step()
    assert result["tokens"] == tokens + 460 and float(result["loss"]) == float(by_hand.step()["loss"])


def test_a_steps_batch_is_shown_as_it_was_trained(corpus, tmp_path):
    config = small({"data.paths": corpus, "train": {"steps": 2, "rampup": {"start": 8, "increment": 8, "samples": 16}}})
    run = mxla.train(config, out=tmp_path)
    batch, text = Trainer(run.config, out=tmp_path).datasets.batch(range(8, 24)), list(batch_as_text(tmp_path, 2))
    decode = lambda ids: "".join("<|endoftext|>" if n == 256 else chr(n) for n in np.ravel(ids))  # noqa: E731
    assert text[2::2] == [f"{decode(a[0])}⟦{decode(b)}⟧" for a, b in zip(batch["tokens"], batch["labels"], strict=True)]
    with pytest.raises(InputError, match="the run has 2 steps"):
        list(batch_as_text(tmp_path, 3))
