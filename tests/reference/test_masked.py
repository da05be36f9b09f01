"""Megatron Core's BERT and T5 samples, from a run's settings."""

import numpy as np
import pytest

from mxla.data.sampling.datasets import Datasets
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.models.masking.orders import Sentences
from mxla.models.table import sample_builder
from mxla.models.tokenization import with_special_tokens
from tests.reference.cases import ROOT, folders, read
from tests.support import small


def settings_of(case, folder):
    options, vocabulary = case["options"], case["vocabulary"]
    words = [f"{'##' * (n in vocabulary['continuation_ids'])}w{n}" for n in range(vocabulary["size"])]
    words[max(n for n, word in enumerate(words) if word[0] == "w")] = "[UNK]"
    for name in ("pad", "cls", "sep", "mask", "bos", "eos"):
        words[vocabulary[name]] = f"[{name.upper()}]"
    for n, index in enumerate(vocabulary["additional_special_tokens_ids"]):
        words[index] = f"<extra_id_{n}>"
    (folder / "vocab.txt").write_text("\n".join(words))
    if case["kind"] == "bert":
        own = {"model.bert": {"token_types": 2, "sentence_order": options["classification_head"]}}
        own["train.seq_len"] = options["sequence_length"]
    else:
        own = {"model.encoder": {"layers": 1, "seq_len": options["sequence_length"], "start_token": vocabulary["bos"]}}
        own["train.seq_len"] = options["sequence_length_decoder"]
    masking = {
        "probability": options["masking_probability"],
        "short_probability": options["short_sequence_probability"],
    }
    masking |= {"longest_span": options["masking_max_ngram"], "whole_words": options["masking_do_full_word"]}
    data = {"paths": ROOT / case["prefix"], "tokenizer": folder / "vocab.txt", "order": "megatron", "masking": masking}
    return small(own, {"data": data | {"split": options["split"]}, "train.seed": options["random_seed"]})


@pytest.mark.parametrize("folder", folders("masked"), ids=lambda path: path.name)
@pytest.mark.parametrize("split", ["train", "valid"])
def test_masked_samples(folder, split, tmp_path):
    case, expected = read(folder / "case.json"), np.load(folder / "expected.npz")
    wanted = {name.removeprefix(f"{split}_"): expected[name] for name in expected if name.startswith(split)}
    config = settings_of(case, tmp_path)
    tokenizer = with_special_tokens(load_tokenizer(config.data), config)
    data = Datasets(sample_builder(config), tokenizer, case["num_samples"][0])
    (source,) = data.sources if split == "train" else data.validation_sources
    rows = Sentences(
        source.stream, case["num_samples"][split == "valid"], config, sample_builder(config).masker(tokenizer)
    )
    first = source.stream.parts[0].sequences.start
    assert np.array_equal(rows.index + np.array([first, first, 0]), wanted.pop("sample_index"))

    batch = data.batch(range(rows.size)) if split == "train" else data._batch(rows, range(rows.size), data._transform)
    found = {"labels": np.where(batch["loss_mask"], batch["labels"], -1), "loss_mask": batch["loss_mask"]}
    if case["kind"] == "bert":
        found |= {
            "text": batch["tokens"],
            "types": batch["token_types"],
            "is_random": batch.get("swapped", np.zeros(rows.size)),
        }
        # Megatron also masks a random replacement that happens to be the padding's id.
        found["padding_mask"] = ~batch["padding"] & (batch["tokens"] != case["vocabulary"]["pad"])
    else:
        found |= {"text_enc": batch["encoder_tokens"], "text_dec": batch["tokens"]}
        found |= {"enc_mask": ~batch["encoder_padding"], "dec_mask": ~batch["padding"]}
    edges = np.append(0, source.stream.sequence_lengths().cumsum())
    found["truncated"] = edges[rows.index[:, 1]] - edges[rows.index[:, 0]] > rows.index[:, 2]
    assert found.keys() == wanted.keys()
    for name, x in wanted.items():
        assert np.array_equal(found[name], x), name
