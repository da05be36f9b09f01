"""`mxla generate` against transformers."""

import json

import pytest
import scipy.special

from mxla import InputError
from mxla.inference.generation import generate
from mxla.inference.generator import Generator
from tests.commands import mxla_command
from tests.data.files import byte_pairs, write
from tests.pretrained import greedy, logits, make

PROMPT = "one two, thanks"
GREEDY = {"max_new_tokens": 12, "temperature": 0, "seed": 0}


def test_the_command_prints_transformers_greedy_tokens_and_stops_where_it_does(tmp_path):
    tokenizer, theirs = byte_pairs(), make("llama", tmp_path)
    wanted = greedy(theirs, tokenizer.encode(PROMPT).ids, 12)
    result = mxla_command(
        "generate", tmp_path, "--prompt", PROMPT, "--max-new-tokens", 12, "--temperature", 0, "--json"
    )
    assert json.loads(result.stdout) == {"text": tokenizer.decode(wanted), "tokens": wanted} and len(wanted) == 12
    write(tmp_path, {"generation_config.json": json.dumps({"eos_token_id": [0, wanted[5]]})})
    stop = wanted.index(wanted[5])
    assert generate(tmp_path, PROMPT, **GREEDY)[:2] == (tokenizer.decode(wanted[:stop]), wanted[: stop + 1])


def test_learned_positions_end_the_text_and_refuse_a_longer_prompt(tmp_path, caplog):
    make("gpt2", tmp_path)
    assert len(generate(tmp_path, "~" * 47, **GREEDY).tokens) == 4 and "at most 4 tokens" in caplog.text
    with pytest.raises(InputError, match="51 tokens, but the model only 50 positions"):
        generate(tmp_path, "~" * 51, **GREEDY)


def test_the_command_takes_cuts_and_stop_strings_and_gives_log_probabilities(tmp_path):
    tokenizer, theirs = byte_pairs(), make("llama", tmp_path)
    ids = tokenizer.encode(PROMPT).ids
    new = greedy(theirs, ids, 12)
    stop = tokenizer.decode(new).replace("\ufffd", "")[3]
    options = "--temperature=9", "--top-k=5", "--top-p=0.1", "--stop=never", f"--stop={stop}", "--logprobs", "--json"
    found = json.loads(mxla_command("generate", tmp_path, "--prompt", PROMPT, *options).stdout)
    wanted = scipy.special.log_softmax(logits(theirs, [ids + found["tokens"]])[0, len(ids) - 1 : -1], axis=-1)
    assert found["text"] == tokenizer.decode(new).partition(stop)[0]
    assert found["logprobs"] == pytest.approx(wanted.max(axis=1), abs=1e-4)


def test_only_the_devices_that_the_layout_asks_for_are_taken(tmp_path):
    make("mixtral", tmp_path)
    for settings, count in (
        (["parallel.tensor=2"], 2),
        (["parallel.expert=2"], 2),
        (["parallel.dispatcher=all_gather"], 1),
    ):
        assert (
            Generator(tmp_path, settings, "serve").engine(16, slots=1).runner.decode_step.sharded_model.mesh.size
            == count
        )
    with pytest.raises(InputError, match="no effect"):
        Generator(tmp_path, ["parallel.data=2"], "serve")


@pytest.mark.parametrize("wrong", [{"top_p": 1.5}, {"top_k": -1}, {"stop": ""}, {"temperature": float("nan")}])
def test_a_wrong_setting_is_refused_before_the_model_is_opened(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        generate("missing/folder/", PROMPT, **GREEDY | wrong)


def test_a_draft_model_changes_no_token_and_one_that_cannot_serve_is_refused(tmp_path):
    for case in ("llama", "mamba2"):
        make(case, tmp_path / case)
    asked = {"model": tmp_path / "llama", "prompt": "one", "max_new_tokens": 12, "seed": 1}
    assert generate(**asked, draft=tmp_path / "llama").tokens == generate(**asked).tokens
    wrong = {"mtp": "no multi-token", tmp_path / "mamba2": "Mamba", None: "needs --draft", tmp_path / "llama": "1 to 8"}
    for draft, cause in wrong.items():
        with pytest.raises(InputError, match=cause):
            generate(**asked, draft=draft, draft_tokens=None if cause == "Mamba" else 9)
