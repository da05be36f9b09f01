"""Megatron Core's token files byte for byte, and its samples in its order."""

import dataclasses

import numpy as np
import pytest

from mxla.config.run import DataConfig
from mxla.data.sampling.datasets import Datasets
from mxla.data.sampling.megatron_order import GptDatasetOptions, MegatronOrder, split_bounds
from mxla.data.sampling.rows import as_batch
from mxla.data.store.indexed import IndexedWriter, open_indexed
from mxla.data.store.merge import merge
from mxla.data.store.stream import Stream, TokenFile
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.models.table import sample_builder
from tests.data.files import save_words
from tests.reference.cases import ROOT, folders, read
from tests.support import small

FILES = sorted(path.with_suffix("") for path in (ROOT / "indexed").glob("*.json"))
SPLITS = ("train", "valid", "test")
by_name = {"ids": lambda path: path.name}


def assert_same_files(found, wanted):
    for suffix in ("bin", "idx"):
        assert found(suffix).read_bytes() == wanted.with_suffix(f".{suffix}").read_bytes(), suffix


@pytest.mark.parametrize("prefix", FILES, **by_name)
def test_a_token_file_is_read(prefix):
    case, file = read(prefix.with_suffix(".json")), open_indexed(prefix)
    assert file.tokens.dtype == case["dtype"]
    assert file.lengths.tolist() == case["sequence_lengths"] and file.pointers.tolist() == case["sequence_pointers"]
    assert file.documents.tolist() == case["document_indices"]
    assert (file.modes if file.modes is None else file.modes.tolist()) == case.get("sequence_modes")
    sequences = np.split(file.tokens, file.offsets(np.arange(1, len(file.lengths))))
    edges = zip(file.documents, file.documents[1:], strict=False)
    assert [[x.tolist() for x in sequences[a:b]] for a, b in edges] == case["documents"]


@pytest.mark.parametrize("prefix", FILES, **by_name)
def test_a_token_file_is_written_byte_for_byte(prefix, tmp_path):
    case = read(prefix.with_suffix(".json"))
    modes = case.get("sequence_modes")
    with IndexedWriter(tmp_path, case["dtype"]) as writer:
        for document, first in zip(case["documents"], case["document_indices"], strict=False):
            tokens, lengths = np.array([token for x in document for token in x]), np.array(list(map(len, document)))
            marks = modes and np.array(modes[first : first + len(document)])
            writer.add(tokens, lengths, np.array([len(document)]), marks)
        writer.finish(modes=modes is not None)
    assert_same_files(lambda suffix: tmp_path / suffix, prefix)


@pytest.mark.parametrize("prefix", FILES, **by_name)
def test_token_files_are_merged_byte_for_byte(prefix, tmp_path):
    names = read(prefix.with_suffix(".json")).get("merged_from", [prefix.name])
    merge([prefix.with_name(name) for name in names], tmp_path / "all")
    assert_same_files(lambda suffix: tmp_path / f"all.{suffix}", prefix)


def megatron_order(case, split):
    blend = case["blend_per_split"][split] if case["blend_per_split"] else case["blend"]
    shares = DataConfig(split=case["split"]).split_shares
    if not blend or (shares and not (*shares, 0, 0)[split]):
        return None
    streams = [
        Stream.of([TokenFile(p, open_indexed(ROOT / p), case["eod"], 2**31, stamp=p)]) for p in blend["prefixes"]
    ]
    if shares:
        streams = [stream.cut_at_sequences(*split_bounds(shares, stream.sequences)[split]) for stream in streams]
    options = GptDatasetOptions(
        case["sequence_length"],
        case["random_seed"],
        case["eod_mask_loss"],
        partial=split == 1 and not case["drop_last_partial_validation_sequence"],
        extra=int(case["add_extra_token_to_sequence"]),
        surplus=case["mid_level_dataset_surplus"],
    )
    weights = None if len(streams) == 1 and not shares else blend["weights"]
    return MegatronOrder(streams, weights, case["num_samples"][split], options)


def mask_settings(case):
    return {
        "isolate_documents": case["reset_attention_mask"],
        "reset_positions": case["reset_position_ids"],
        "mask_end_loss": case["eod_mask_loss"],
    }


def as_megatron_gives_it(batch):
    places, documents = np.arange(batch["tokens"].shape[1]), batch.get("documents", 0 * batch["tokens"])
    forbidden = (places > places[:, None]) | (documents[:, None] != documents[:, :, None])
    named = {name: batch[name] for name in ("tokens", "labels", "loss_mask")}
    return named | {"position_ids": batch["positions"], "attention_mask": forbidden[:, None]}


def indices(order, options):
    if order._blend is not None:
        sources, numbers = np.array(list(map(order.locate, range(order.size)))).T
        sizes = [rows.size for rows in order.sets]
        return {"dataset_index": sources, "dataset_sample_index": numbers, "component_lengths": sizes}
    (rows,), lacking = order.sets, 1 - options["extra"]
    tokens = np.minimum(np.arange(1, rows.size + 1) * options["length"] - lacking, rows.edges[-1] - 1)
    places = rows.edges.searchsorted(tokens, "right") - 1
    places[np.arange(1, rows.size + 1) * options["length"] - lacking >= rows.edges[-1]] = len(rows.order) - 1
    return {
        "document_index": rows.order.astype(int) + rows._stream.parts[0].sequences.start,
        "sample_index": [(0, 0), *zip(places, tokens - rows.edges[places] + lacking, strict=True)],
        "shuffle_index": rows.shuffle,
    }


@pytest.mark.parametrize("folder", folders("gpt_samples"), **by_name)
def test_samples_and_their_indices_are_megatrons(folder):
    case, expected, found = read(folder / "case.json"), read(folder / "expected.npz"), {}
    for split, name in enumerate(SPLITS):
        if order := megatron_order(case, split):
            rows = list(map(order.row, range(order.size)))
            arrays = as_megatron_gives_it(as_batch(rows, case["sequence_length"], DataConfig(**mask_settings(case))))
            arrays |= indices(order, dataclasses.asdict(order.sets[0]._options))
            found |= {f"{name}_{key}": array for key, array in arrays.items()}
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, err_msg=name)


def a_run_can_ask_for(folder):
    """A run has a length, a label for each token, and Megatron's default surplus."""
    case = read(folder / "case.json")
    return case["num_samples"][0] and case["add_extra_token_to_sequence"] and case["mid_level_dataset_surplus"] == 0.005


@pytest.mark.parametrize("folder", list(filter(a_run_can_ask_for, folders("gpt_samples"))), **by_name)
def test_a_runs_settings_give_megatrons_samples(folder, tmp_path):
    case, expected = read(folder / "case.json"), read(folder / "expected.npz")
    data = {"order": "megatron", "split": case["split"], "samples": case["num_samples"][0]} | mask_settings(case)
    for kind, blend in zip(("", "validation_"), case["blend_per_split"] or [case["blend"]], strict=False):
        if blend:
            data[f"{kind}paths"] = [str(ROOT / prefix) for prefix in blend["prefixes"]]
            data[f"{kind}weights"] = blend["weights"] or []
    if not case["split"] and "validation_paths" not in data:
        data["validation_fraction"] = 0
    data["tokenizer"] = save_words(tmp_path, {"?": int(not case["eod"]), "<stop>": case["eod"], "last": 2**20})
    train = {"seq_len": case["sequence_length"], "seed": case["random_seed"]}
    config = small({"data": data, "train": train, "model.vocab_size": 2**20 + 1})
    batch = Datasets(sample_builder(config), load_tokenizer(config.data), 1).batch(range(len(expected["train_tokens"])))
    for name, array in as_megatron_gives_it(batch).items():
        np.testing.assert_array_equal(array, expected[f"train_{name}"], err_msg=name)
