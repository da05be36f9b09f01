"""Fill-in-the-middle."""

import numpy as np
import pytest

from mxla import InputError
from mxla.data.sampling.datasets import Datasets
from mxla.data.sampling.fim import FillInTheMiddle
from mxla.data.sampling.rows import window
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.models.table import sample_builder
from tests.data.files import as_lines, write
from tests.megatron.jobs import TINY, config_of, recorded
from tests.support import small

TOKENS = {"prefix_token": "<", "middle_token": "^", "suffix_token": ">"}
END = Tokenizer.end


def row_of(ids, end=END):
    return window(np.array(ids), np.array(ids) == end, len(ids) - 1, mask_end_loss=False)


@pytest.mark.parametrize("case", recorded("fim")["cases"], ids=lambda case: f"{case['seed']}")
def test_the_same_random_numbers_give_megatrons_row(case):
    ids, wanted = ([END if x == "@" else ord(x) for x in text] for text in (recorded("fim")["row"], case["row"]))
    fragments = {"split_token": "$", "fragment_rate": 0.7} if case["split"] else {}
    fim = TOKENS | fragments | {"rate": 0.9, "spm_rate": 0.4, "skip_prefix": "#skip"}
    transform = FillInTheMiddle(small({"data.fim": fim, "train.seq_len": len(ids) - 1}), Tokenizer())
    row = transform.rearranged(row_of(ids), np.random.RandomState(case["seed"]))
    assert (row.tokens.tolist(), row.labels.tolist()) == (wanted[:-1], wanted[1:])
    assert row.ends.tolist() == (row.tokens == END).tolist() and row.loss_mask.all()


def restored(ids, prefix, middle, suffix):
    """Puts a document's middle back."""
    first, second = ids.index(suffix), ids.index(middle)
    assert ids[0] == prefix
    return ids[1:first] + ids[second + 1 :] + ids[first + 1 : second]


@pytest.mark.parametrize("name", ["bytes", "numbers:300"])
@pytest.mark.parametrize("seed", range(5))
def test_no_token_is_lost_or_changed_where_text_cannot_be_cut(name, seed):
    """The rows begin within a character, and the text of `numbers` cannot be cut within a number."""
    tokens = TOKENS if name == "bytes" else {key: str(ord(token)) for key, token in TOKENS.items()}
    config = small({"data.fim": tokens | {"rate": 1}, "data.tokenizer": name, "train.seq_len": 64})
    tokenizer = load_tokenizer(config.data)
    document = list("你好, wörld".encode()[seed % 3 :])
    row = FillInTheMiddle(config, tokenizer)(row_of([*document, tokenizer.end], tokenizer.end), seed)
    assert restored(row.tokens.tolist(), *b"<^>") == document and row.labels[-1] == tokenizer.end


def datasets_of(*settings):
    config = small(*settings)
    return Datasets(sample_builder(config), Tokenizer(), 100)


def test_training_rows_are_rearranged_at_the_rate_and_validation_rows_are_not(tmp_path):
    data = {"data.paths": write(tmp_path, {"a.jsonl": as_lines([{"text": "some text"}] * 2000)}), "train.seq_len": 100}
    datasets = datasets_of(data, {"data.fim": TOKENS | {"rate": 0.3, "spm_rate": 0}})
    tokens = datasets.batch(range(100))["tokens"]
    documents = (tokens == END).sum() + len(tokens)  # About 1,000, so three standard errors are 0.045.
    assert (tokens == ord("<")).sum() / documents == pytest.approx(0.3, abs=0.045)
    np.testing.assert_array_equal(datasets.batch([7])["tokens"][0], tokens[7])
    assert not any((batch["tokens"] == ord("<")).any() for batch in datasets.validation(1))


def test_a_missing_token_and_conversations_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"prefix_token=<fim_prefix> is not one token"):
        datasets_of({"data.fim.rate": 0.5, "data.paths": "mock"})
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    chats = {"data.paths": write(tmp_path, {"a.jsonl": as_lines([chat] * 99)}), "train.seq_len": 64}
    with pytest.raises(InputError, match="is for plain text"):
        datasets_of(chats, {"data.fim": TOKENS | {"rate": 0.5}})


def test_megatrons_flags_set_it():
    config = config_of(
        TINY, "--fim-data --fim-spm-rate 0.1 --fim-split-sample x --fim-fragment-rate 1 --fim-no-prefix y"
    )
    wanted = {"rate": 0.5, "spm_rate": 0.1, "split_token": "x", "fragment_rate": 1, "skip_prefix": "y"}
    assert config.data.fim == type(config.data.fim)(**wanted) and config_of(TINY, "--fim-rate 1").data.fim is None
