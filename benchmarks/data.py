"""Tokenizing against `tokenizers`, indices against Megatron Core, and packing against padding."""

import concurrent.futures
import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tokenizers

from benchmarks.measure import Row, median_seconds
from mxla import Config, Trainer
from mxla.data.sampling.megatron_order import GptDatasetOptions, MegatronOrder
from mxla.data.store.indexed import IndexedWriter, open_indexed
from mxla.data.store.sources import find
from mxla.data.store.stream import Stream, TokenFile

_END = "<|endoftext|>"
_LENGTH = 2048
_SEED = 1234
_WEIGHTS = [float(n) for n in range(6, 16)]


def _texts() -> list[str]:
    """Python's standard library, in documents of 100 lines."""
    files = (Path(file.path).read_text(errors="replace").splitlines(keepends=True) for file in find("demo").raw)
    return ["".join(lines) for file in files for lines in itertools.batched(file, 100)]


def _command(*arguments: object) -> tuple[float, float]:
    """The seconds of an mxla command, and the peak of its processes' memory together, in MiB."""
    start = time.perf_counter()
    peak = 0
    process = psutil.Popen([sys.executable, "-m", "mxla", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while True:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(recursive=True))))
        with contextlib.suppress(psutil.TimeoutExpired):
            assert process.wait(0.5) == 0
            return time.perf_counter() - start, peak / 2**20


def prepare() -> Iterator[Row]:
    base = _texts()
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator(base, 32768, special_tokens=[_END], show_progress=False)
    peer = tokenizers.Tokenizer.from_str(pairs.to_str())
    once = np.array([token for text in peer.encode_batch_fast(base) for token in (*text.ids, peer.token_to_id(_END))])
    for copies, rounds in ((4, 3), (40, 1)):
        ours = []
        theirs = []
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            texts = base * copies
            peer.save(f"{folder}/tokenizer.json")
            with (folder / "a.jsonl").open("w") as file:
                file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
            for out in (folder / str(n) for n in range(rounds)):
                ours.append(_command("data", "prepare", folder / "a.jsonl", "--out", out, "--tokenizer", folder))
                assert (open_indexed(out).tokens.reshape(copies, -1) == once).all()
                start = time.perf_counter()
                for batch in itertools.batched(texts, 1000):
                    peer.encode_batch_fast(batch)
                theirs.append(time.perf_counter() - start)
        size = sum(len(text.encode()) for text in texts) / 1e6
        speeds = size / statistics.median(seconds for seconds, _ in ours), size / statistics.median(theirs)
        memory = {"peak MiB": max(peak for _, peak in ours)}
        yield Row(f"prepare {size:.0f} MB", "MB/s", speeds[0], "encode_batch_fast", speeds[1], 0.85, details=memory)


def _sparse_sources(folder: Path, samples: int) -> list[str]:
    """Documents of about 1,000 tokens, 1.4 to 0.6 epochs' worth. Indices need no tokens, so the .bin is a hole."""
    for index in range(len(_WEIGHTS)):
        lengths = np.random.default_rng(index).geometric(1e-3, samples * _LENGTH // 1000 // len(_WEIGHTS))
        with IndexedWriter(folder, "<u2") as writer:
            writer.add(np.empty(0), lengths, np.ones(len(lengths), int), None)
            writer.finish(modes=False)
        os.truncate(folder / "bin", 2 * lengths.sum())
        for name in ("bin", "idx"):
            (folder / name).replace(folder / f"{index}.{name}")
    return [str(folder / str(index)) for index in range(len(_WEIGHTS))]


type Builder = Callable[[], list[np.ndarray]]


def _our_builder(prefixes: list[str], samples: int, cache: str) -> Builder:
    def build() -> list[np.ndarray]:
        streams = [Stream.of([TokenFile(path, open_indexed(path), 0, 2**16, stamp=path)]) for path in prefixes]
        order = MegatronOrder(streams, _WEIGHTS, samples, GptDatasetOptions(_LENGTH, _SEED))
        return [*order._blend[:2], *(array for rows in order.sets for array in (rows.order, rows.shuffle))]

    os.environ["MXLA_CACHE_DIR"] = cache
    return build


def _megatrons_builder(prefixes: list[str], samples: int, cache: str) -> Builder:
    import torch

    vars(torch.jit).setdefault(
        "script", lambda function: function
    )  # Megatron's layers import it; torch has dropped it.
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    torch.distributed.get_rank = lambda: 0  # It asks even outside a process group.
    config = GPTDatasetConfig(
        random_seed=_SEED,
        sequence_length=_LENGTH,
        blend=(prefixes, _WEIGHTS),
        split="1,0,0",
        path_to_cache=cache,
        tokenizer=types.SimpleNamespace(vocab_size=2**15, eod=0, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        num_dataset_builder_threads=os.cpu_count(),
    )

    def build() -> list[np.ndarray]:
        blend = BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0]
        parts = (array for rows in blend.datasets for array in (rows.document_index, rows.shuffle_index))
        return [blend.dataset_index, blend.dataset_sample_index, *parts]

    return build


def _build(builder: Callable[..., Builder], *arguments: Any) -> tuple[float, float, list[int]]:
    """The seconds, the peak memory above that after the imports in MiB, and checksums of the indices."""
    build = builder(*arguments)
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start = time.perf_counter()
    arrays = build()
    seconds = time.perf_counter() - start
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return seconds, (peak - before) / 2**20, [zlib.crc32(array.astype(np.int64).data) for array in arrays]


def _afresh(*arguments: Any) -> tuple[float, float, list[int]]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_build, *arguments).result()


def indices() -> Iterator[Row]:
    for samples in (10**6, 10**7):
        found = []
        with tempfile.TemporaryDirectory() as folder:
            prefixes = _sparse_sources(Path(folder), samples)
            for _ in range(3):
                with tempfile.TemporaryDirectory() as cache:
                    sides = [
                        _afresh(b, prefixes, samples, cache) for b in (_our_builder, _megatrons_builder, _our_builder)
                    ]
                assert sides[0][2] == sides[1][2] == sides[2][2]
                found.append([side[:2] for side in sides])
        ours, theirs, again = np.median(found, axis=0).tolist()
        details = {"cached s": again[0], "peak MiB": ours[1], "the peer's peak MiB": theirs[1]}
        name = f"indices of {samples:,} samples from 10 sources"
        yield Row(name, "s", ours[0], "megatron-core", theirs[0], 1, at_most=True, details=details)


def packing() -> Iterator[Row]:
    """Conversations of 40 to 500 tokens, most of them short, through the loader and the real step."""
    lengths = np.random.default_rng(0).lognormal(4.5, 0.7, 2000).astype(int).clip(20, 480)
    with tempfile.TemporaryDirectory() as folder:
        examples = ({"prompt": "Go", "completion": text[:n]} for text, n in zip(itertools.cycle(_texts()), lengths))
        Path(folder, "a.jsonl").write_text("".join(json.dumps(example) + "\n" for example in examples))
        config = Config.load("tiny", {"data.paths": folder, "train": {"seq_len": 512, "batch_size": 8}})
        trainers = [Trainer(config.override({"data.packing": packed})) for packed in (True, False)]
        shares: list[list[Any]] = [[], []]

        def step(side: int) -> Any:
            shares[side].append(trainers[side].step()["live_fraction"])
            return shares[side][-1]

        times = median_seconds(lambda: step(0), lambda: step(1), calls=4)
    live = np.mean(shares, axis=1).tolist()
    speeds = [share * 8 * 512 / seconds for share, seconds in zip(live, times, strict=True)]
    details = {"live share": live[0], "padded": live[1]}
    yield Row("packed conversations, tiny, 8 x 512", "live tokens/s", speeds[0], "padded", speeds[1], details=details)
