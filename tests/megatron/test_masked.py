"""`--entry bert` and `--entry t5`."""

import string

import pytest

import mxla
from mxla import InputError
from mxla.api.megatron import run
from mxla.megatron.checking import checked, parameters
from mxla.megatron.translation import Translation
from tests.families.cases import prose
from tests.megatron.jobs import TINY
from tests.megatron.test_flags import assert_has

T5 = "--decoder-num-layers 3 --decoder-seq-length 6 --vocab-extra-ids 9 "
WORDS = TINY.replace("NullTokenizer", "BertWordPieceLowerCase")


def config_of(entry, flags):
    return checked(Translation(f"{WORDS} {flags}".split(), entry), None).config


@pytest.mark.parametrize(
    ("entry", "flags", "count", "settings"),
    [
        ("bert", "--mask-prob 0.2", 9538, {"model.bert.token_types": 2, "data.masking.probability": 0.2}),
        ("bert", "--bert-no-binary-head --short-seq-prob 0", 9200, {"data.masking.short_probability": 0}),
        ("t5", T5, 22064 + 64, {"model.encoder.seq_len": 8, "train.seq_len": 6, "data.masking.sentinels": 9}),
        ("t5", T5 + "--position-embedding-type relative", 22192 + 64, {"model": {"layers": 3, "encoder.layers": 2}}),
    ],
)
def test_a_model_has_the_parameters_of_megatron_cores(entry, flags, count, settings):
    """The counts are those of its `BertModel` and `T5Model`, release 0.16.1.

    T5's two last norms are added: they need Transformer Engine, and are left out on a CPU.
    """
    config = config_of(entry, flags)
    assert parameters(config) == count
    assert_has(config, settings | {"data.order": "megatron"})


def test_a_flags_verdict_follows_the_script():
    flags = ["--mask-prob", "0.2", "--bert-no-binary-head", "--decoder-seq-length", "6", "--eod-mask-loss"]
    found = {
        x: " ".join(verdict for verdict, _ in Translation(flags, x).verdicts.values()) for x in ("gpt", "bert", "t5")
    }
    assert found == {
        "gpt": "no_effect no_effect unsupported honoured",
        "bert": "honoured honoured unsupported no_effect",
        "t5": "honoured no_effect honoured no_effect",
    }
    with pytest.raises(InputError, match="--entry t5 needs --decoder-seq-length"):
        config_of("t5", "")


@pytest.mark.slow
@pytest.mark.parametrize(("entry", "flags", "size"), [("bert", "", 43), ("t5", T5, 52)])
def test_a_job_trains_with_megatrons_further_tokens(entry, flags, size, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.digits, *(f"##{n}" for n in range(10))]
    (tmp_path / "vocab.txt").write_text(
        "\n".join(
            [*words, *["times", "is", "truly", "so", "it", ".", ",", "!", "a", "b", "c", "d", "e", "f", "g", "h"]]
        )
    )
    flags = f"""{WORDS.replace("--mock-data", "")} {flags} --data-path {prose(tmp_path)}
        --num-layers 1 --train-iters 2 --eval-iters 0 --hidden-dropout 0 --attention-dropout 0 --no-pad-vocab-size
        --save {tmp_path}/run --log-interval 1 --mask-prob 0.4 --vocab-file {tmp_path}/vocab.txt"""
    run(Translation(flags.split(), entry))
    found = mxla.Run(tmp_path / "run")
    assert found.config.model.vocab_size == size and [row["loss"] > 0 for row in found.metrics] == [True, True]
    with pytest.raises(InputError, match="BertWordPieceCase contradicts the case of the words"):
        run(Translation([*flags.split(), "--tokenizer-type", "BertWordPieceCase"], entry))
