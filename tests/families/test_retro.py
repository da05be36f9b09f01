"""RETRO's neighbours are found, come in time and no earlier, and help."""

import json

import numpy as np
import pytest

import mxla
from mxla.data.store.conversion import prepare_files
from mxla.data.store.indexed import open_indexed
from mxla.errors import InputError
from mxla.retrieval.database import find_neighbours
from mxla.retrieval.embedding import Embedder
from tests.families.cases import batch_of, config_of, data_of, prose, write_lines
from tests.support import GPT, small, trainer_on


@pytest.fixture(scope="module")
def changes():
    """For changed inputs, the places whose logits move."""
    model, batch = trainer_on(config := config_of("retro"), []).model, batch_of(config)
    given = {"tokens": batch["tokens"][:1], "neighbours": batch["neighbours"][:1], "documents": np.zeros((1, 20), int)}

    def moved(name, place, **others):
        changed = given[name].copy()
        changed[0, place] = (changed[0, place] + 1) % 257
        difference = model(**given | others) - model(**given | others | {name: changed})
        return np.flatnonzero(np.abs(difference).max(axis=2)[0]).tolist()

    return moved


@pytest.mark.parametrize("chunk", range(5))
def test_neighbours_act_from_their_chunks_last_token_on(changes, chunk):
    assert changes("neighbours", chunk) == list(range(4 * chunk + 3, 20))


def test_a_token_acts_on_no_earlier_one(changes):
    assert [changes("tokens", place) for place in range(20)] == [list(range(place, 20)) for place in range(20)]


@pytest.mark.parametrize("edge", [7, 8, 9])
def test_documents_stay_apart(changes, edge):
    documents = np.arange(20)[None] >= edge
    assert changes("tokens", edge - 1, documents=documents) == [edge - 1]
    assert changes("neighbours", 1, documents=documents) == list(range(7, 20 if edge == 7 else edge))


def test_it_starts_as_the_decoder_that_it_is_given(tmp_path):
    source = mxla.Trainer(small(GPT, {"model.layers": 3}), batches=[], out=tmp_path)
    source.save()
    model = mxla.Trainer(config := config_of("retro", {"checkpoint.start_from": tmp_path}), batches=[]).model
    batch = batch_of(config)
    np.testing.assert_allclose(
        model(batch["tokens"], neighbours=batch["neighbours"]), source.model(batch["tokens"]), atol=1e-5
    )
    with pytest.raises(InputError, match="would stay random"):
        mxla.Trainer(config.override({"train.frozen": "encoder"}), batches=[])


@pytest.mark.parametrize("index", [None, "IVF2,Flat"])
def test_neighbours_are_the_nearest_chunks_of_other_documents(index, embedder, tmp_path):
    texts = ["same" * 30, *(f"{n * 7919 % 1000:03}-is-{n:03}"[: 5 + n % 6] for n in range(90)), "samething"]
    path = write_lines(tmp_path / "a.jsonl", ({"text": text} for text in texts))
    prefix, count = find_neighbours(
        [path], str(tmp_path / "a"), tokenizer="bytes", embedder=embedder, chunk=4, neighbours=3, index=index
    )
    tokens, ends = open_indexed(prefix).tokens, np.cumsum([len(text) + 1 for text in texts])
    chunks = [(n, ends[n] - len(x) - 1 + k, x[k : k + 4]) for n, x in enumerate(texts) for k in range(0, len(x) + 1, 4)]
    documents, starts, words = map(np.array, zip(*chunks, strict=True))
    vectors, spans = Embedder(embedder)(words.tolist()), np.load(f"{prefix}.neighbours.npy")
    likeness = np.where(documents[:, None] == documents, -2, vectors @ vectors.T)
    found = starts.searchsorted(spans[..., 0])
    assert count == len(chunks) and np.array_equal(starts[found], spans[..., 0])
    np.testing.assert_allclose(np.take_along_axis(likeness, found, 1), -np.sort(-likeness)[:, :3], atol=1e-5)
    assert np.array_equal(spans[..., 1], np.minimum(spans[..., 0] + 8, ends[documents[found]]))

    data, _ = data_of(config_of("retro", {"data": {"paths": prefix, "validation_fraction": 0}}))
    batch = data.batch(range(-(-count // 5)))
    assert sorted(batch["tokens"][~batch["padding"]]) == sorted(tokens) and batch["loss_mask"].sum() == len(
        tokens
    ) - len(texts)
    of_same = batch["neighbours"][(batch["tokens"].reshape(-1, 5, 4) == list(b"same")).all(axis=2)][:, 0]
    assert sorted(bytes(x.tolist()) for x in of_same.clip(0, 255)).count(b"samethin") == 30


def facts(folder, embedder, count):
    """Two documents have each random key and its value, so only a neighbour can tell a value."""
    generator = np.random.default_rng(0)
    texts = ["".join(generator.choice(list("abcdefghijklmnopqrst"), 11)) for _ in range(count)]
    path = write_lines(folder / "facts.jsonl", ({"text": text} for text in texts for _ in range(2)))
    return find_neighbours([path], str(folder / "facts"), tokenizer="bytes", embedder=embedder, chunk=6, neighbours=1)[
        0
    ], texts


@pytest.mark.exhaustive
def test_neighbours_that_hold_the_answer_beat_shuffled_ones(embedder, tmp_path):
    prefix, texts = facts(tmp_path, embedder, 3000)
    settings = {
        "model": {"layers": 1, "width": 32, "heads": 2, "mlp_width": 32, "init_std": 0.1},
        "model.retro": {"chunk": 6, "neighbours": 1, "layers": 0, "encoder_layers": 1},
        "train": {"steps": 900, "seq_len": 12, "batch_size": 32},  # Some seeds still learn at 600.
        "optimizer.lr": 0.01,
        "parallel.data": 1,
    }
    run = mxla.train(model="tiny-retro", data=prefix, out=tmp_path / "true", overrides=settings)
    assert run.generate(texts[-1][:6], temperature=0, max_new_tokens=6) == texts[-1][6:]  # It was held out.
    np.save(f"{prefix}.neighbours.npy", np.random.default_rng(0).permutation(np.load(f"{prefix}.neighbours.npy")))
    shuffled = mxla.train(model="tiny-retro", data=prefix, out=tmp_path / "shuffled", overrides=settings)
    print(run.metrics[-1]["eval_loss"], shuffled.metrics[-1]["eval_loss"])
    # Of the 11 targets, 10 are random letters, and a neighbour tells 5 of those.
    assert (
        run.metrics[-1]["eval_loss"] < 5.5 / 11 * np.log(20) < 9.9 / 11 * np.log(20) < shuffled.metrics[-1]["eval_loss"]
    )
    with pytest.raises(InputError, match="the training data has changed"):
        mxla.train(out=tmp_path / "true", overrides={"train.steps": 901})


def test_training_reads_no_held_out_text_as_a_neighbour(embedder, tmp_path):
    texts = [6 * letter + ending for ending in (" ok", " ##") for letter in "abcdefghij"]
    path = write_lines(tmp_path / "a.jsonl", ({"text": text} for text in texts))
    prefix, _ = find_neighbours([path], str(tmp_path / "a"), tokenizer="bytes", embedder=embedder, chunk=6)

    def neighbours(**data):
        own = {"model.retro": {"chunk": 6, "neighbours": 1}, "train.seq_len": 12}
        found, _ = data_of(config_of("retro", own, {"data": {"paths": prefix, "validation_fraction": 0.5} | data}))
        return found.batch(range(10))["neighbours"]

    assert ord("#") in neighbours(reader_version=1) and ord("#") not in neighbours()
    assert ord("k") in neighbours()


def test_a_test_set_takes_its_neighbours_from_the_database(embedder, tmp_path):
    database, texts = facts(tmp_path, embedder, 20)
    path = write_lines(tmp_path / "test.jsonl", [{"text": texts[3]}])
    prefix, _ = find_neighbours([path], str(tmp_path / "test"), tokenizer="bytes", database=str(database))
    own = {
        "model.retro": {"chunk": 6, "neighbours": 2},
        "train.seq_len": 12,
        "data": {"paths": prefix, "validation_fraction": 0},
    }
    assert (
        data_of(config_of("retro", own))[0].batch([0])["neighbours"][0, 0].tolist() == [[*texts[3].encode(), 256]] * 2
    )


def test_neighbours_that_do_not_fit_are_refused(embedder, tmp_path):
    def refused(message, path, **changes):
        with pytest.raises(InputError, match=message):
            data_of(config_of("retro", {"data.paths": path, "model.retro": changes}))

    refused("is text without neighbours: find them with `mxla data retrieve`", path := prose(tmp_path))
    prefix, _ = find_neighbours([path], str(tmp_path / "a"), tokenizer="bytes", embedder=embedder, chunk=4)
    refused("has 2 neighbours a chunk, but model.retro.neighbours=3", prefix)
    refused("has chunks of 4 tokens, but model.retro.chunk=5", prefix, chunk=5)
    record = json.loads((tmp_path / "a.retrieval").read_text())
    (tmp_path / "a.retrieval").write_text(json.dumps(record | {"embedder_fingerprint": 0}))
    with pytest.raises(InputError, match=r"has changed since .* was indexed"):
        find_neighbours([path], str(tmp_path / "c"), tokenizer="bytes", database=str(prefix))
    prepare_files([prose(tmp_path, 31)], str(prefix), {}, None)
    refused("The tokens have changed since", prefix)
    with pytest.raises(InputError, match="has one document"):
        find_neighbours([prose(tmp_path, 1)], str(tmp_path / "b"), tokenizer="bytes", embedder=embedder)
    with pytest.raises(InputError, match="FAISS cannot build --index Nonsense"):
        find_neighbours([str(prefix)], str(prefix), tokenizer="bytes", embedder=embedder, index="Nonsense")
