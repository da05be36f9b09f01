"""Stragglers, spikes and profiles, from made-up timings."""

import types

import numpy as np
import pytest

from mxla.monitoring.spikes import SpikeDetector
from mxla.monitoring.stragglers import StragglerDetector
from mxla.monitoring.timeline import read_spans, summary


def test_noise_and_one_hiccup_make_no_straggler_but_a_steady_delay_does_once():
    generator, stragglers, said = np.random.default_rng(0), StragglerDetector([("", f"node{n}") for n in range(8)]), []
    for step in range(1, 61):
        ranks = [{"step": 1.0, "data": generator.uniform(0, 0.1), "host": generator.uniform(0, 0.1)} for _ in range(8)]
        ranks[2]["data"] += 30 * (step == 5)
        ranks[6]["host"] += 0.4 * (step > 20)
        said += [(step, *found) for found in stragglers.after_step(ranks)]
    ((step, rank, cause, text),) = said
    assert (step, rank, cause) == (30, 6, "host") and text.startswith("rank 6 on node6 spends 0.4")


def test_a_device_must_be_slow_twice():
    stragglers, even, slow = StragglerDetector(()), [[1, 1.1], [1, 0.9]], [[1, 1.1], [1, 1.6]]
    said = [list(stragglers.after_probe(probe)) for probe in (slow, even, slow, slow, slow)]
    assert (
        list(map(len, said)) == [0, 0, 0, 1, 0] and "rank 1 has a slow device: its number 1 takes 1.6x" in said[3][0][2]
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_falling_loss_has_only_its_planted_spikes(seed):
    losses = 2 + 8 / np.sqrt(np.arange(1, 2001)) + np.random.default_rng(seed).normal(0, 0.08, 2000)
    losses[[500, 503, 1500]] += 1.5
    losses[900] = np.nan
    spikes, found = SpikeDetector(), []
    for step, loss in enumerate(losses):
        found += [step] * bool(loss > spikes.limit)
        spikes.add(loss)
    assert found == [500, 503, 1500]


def test_a_gpus_streams_are_summarised_without_counting_overlap_twice():
    def plane(name, **lines):
        def event(name, start, stop):
            return types.SimpleNamespace(name=name, start_ns=start * 1e9, duration_ns=(stop - start) * 1e9, stats=[])

        made = [types.SimpleNamespace(name=line, events=[event(*x) for x in events]) for line, events in lines.items()]
        return types.SimpleNamespace(name=name, lines=made)

    planes = [
        plane("/host:CPU", python=[("mxla/profile", 100, 120), ("mxla/data", 109, 115), ("other", 100, 120)]),
        plane(
            "/device:GPU:0",
            Stream1=[("gemm", 90, 95), ("gemm", 100, 104), ("loop_add_fusion", 104, 106), ("gemm", 118, 125)],
            Stream2=[("ncclDevKernel_AllGather_RING_LL", 103, 110)],
            Modules=[("jit_train_step", 100, 120)],
        ),
    ]
    assert summary(read_spans(planes)) == {"compute": 8, "exposed communication": 4, "data wait": 5, "idle": 3}
