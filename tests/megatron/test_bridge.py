"""Checkpoints without `args`, as Megatron Bridge writes them, and the tokenizers that checkpoints store."""

import base64
import json
import shutil

import numpy as np
import pytest
import torch
import yaml

import mxla
from mxla import Config, InputError
from mxla.checkpoint.tokenizer import tokenizer_for
from mxla.config.equivalence import architecture_settings
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.formats.megatron.flags import Arguments
from mxla.formats.megatron.model import model_settings
from mxla.formats.megatron.run_config import read_provider
from mxla.formats.megatron.shards import unarchived
from mxla.formats.opening import open_model
from mxla.megatron.checking import checked
from mxla.megatron.translation import Translation
from tests.megatron.jobs import RELEASES, TINY, config_of, flags, recorded, saved, with_arguments
from tests.support import trainer_on

BRIDGE = RELEASES / "bridge"


def sections_of(name):
    return yaml.safe_load((BRIDGE / f"{name}.yaml").read_text())


def as_bridges(name, folder, model=None, **others):
    """Copies a checkpoint, with Bridge's two files in place of its `args`."""
    step = shutil.copytree(saved(name), folder / "saved") / "iter_0000020"
    common = unarchived((step / "common.pt").read_bytes())
    torch.save({key: common[key] for key in ("iteration", "opt_param_scheduler") if key in common}, step / "common.pt")
    shutil.copy(BRIDGE / "train_state.pt", step)
    sections = sections_of(name)
    sections["model"] |= model or {}
    sections |= {section: sections.get(section, {}) | fields for section, fields in others.items()}
    (step / "run_config.yaml").write_text(yaml.safe_dump(sections))
    return step


@pytest.mark.parametrize("name", ["llama_tp1", "gpt_pp2", "moe_ep2"])
def test_a_run_config_gives_megatrons_logits(name, tmp_path):
    batch = np.load(saved(name).with_name("batch.npz"))
    found = mxla.load_model(as_bridges(name, tmp_path).parent, dtype="float32")(batch["tokens"])
    np.testing.assert_allclose(found, batch["logits"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("preset", ["llama3.2-1b", "qwen3-30b-a3b", "deepseek-v3", "nemotron-h-8b", "gpt-oss-20b"])
def test_bridges_provider_of_a_published_model_is_our_preset(preset):
    arguments, settings = read_provider(sections_of(preset)["model"])
    args = Arguments()
    args.copy_from_checkpoint(arguments, kinds=("model", "routing"))
    # Bridge 0.3 gives gpt-oss 128 keys before the query's own, and leaves DeepSeek's prediction layer to the recipe.
    differences = {"gpt-oss-20b": {"model.window": 129}, "deepseek-v3": {"model": {"mtp_layers": 0, "mtp_loss": 0.1}}}
    ours = Config.load(preset, differences.get(preset, {})).model
    theirs = Config.from_settings(model_settings(args), settings, {"model.vocab_size": ours.vocab_size}).model
    assert architecture_settings(theirs) == architecture_settings(ours)


def test_a_job_goes_on_from_bridges_checkpoint_with_what_no_flag_can_say(tmp_path):
    model = {"rope_scaling": True, "rope_scaling_factor": 32, "softmax_scale": 0.25, "seq_length": 12}
    step = as_bridges("llama_tp1", tmp_path, model)
    words = [*flags("llama_tp1"), "--load", step.parent, "--save", tmp_path / "run"]
    with pytest.raises(InputError, match="disagrees with the flags"):
        config_of(words, "--use-rope-scaling")
    for done in (20, 21):
        config = config_of(words, "--use-checkpoint-args").override({"parallel.data": 1})
        assert (config.model.rotary.factor, config.model.attention_scale) == (32, 0.25)
        trainer = trainer_on(config, out=tmp_path / "run")
        assert trainer.steps_done == trainer.state.optimizer.count == done
        assert trainer.step()["tokens"] == (done + 1) * 2 * 12
        trainer.save()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"_target_": "megatron.bridge.models.gemma.gemma_provider.GemmaModelProvider"}, "GemmaModelProvider"),
        ({"transformer_layer_spec": {"_target_": "mine.my_spec"}}, "my_spec"),
        ({"activation_func": {"_target_": "torch.nn.functional.gelu"}}, "gelu, with gated_linear_unit=True"),
        ({"attn_logit_softcapping": 50}, "--attn-logit-softcapping"),
        ({"moe_shortcut_connection": True}, "--moe-shortcut-connection"),
        ({"wide_residual": {"num_streams": 2}}, "wide_residual"),
        ({"softmax_type": "new"}, "run_config.yaml: softmax_type is 'new', but must be one of vanilla"),
        ({"window_size": 5}, "run_config.yaml: window_size is 5, but must be a list of two"),
        ({"num_layers": "two"}, "run_config.yaml: num_layers is 'two'"),
        ({"num_moe_experts": 2.5}, "run_config.yaml: num_moe_experts is 2.5"),
        ({"add_bias_linear": "false"}, "run_config.yaml: add_bias_linear is 'false'"),
        ({"softmax_scale": "x"}, "(?s)run_config.yaml: .*attention_scale"),
        ({"use_mup": True}, "--use-mup"),
        ({"activation_func": None}, "Is it damaged"),
        ({"hidden_size": 32}, "its arguments mean"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(model, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_model(as_bridges("llama_tp1", tmp_path, model)).weights()


@pytest.mark.parametrize(
    ("name", "message"), [("run_config.yaml", "lacks the arguments"), ("train_state.pt", "train_state")]
)
def test_a_missing_file_is_named(name, message, tmp_path):
    step = as_bridges("llama_tp1", tmp_path)
    (step / name).unlink()
    with pytest.raises(InputError, match=message):
        assert open_model(step).progress


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attn_logit_softcapping": 0.05}, "--attn-logit-softcapping"),
        ({"activation_func_tanh_clamp_scale": 0.1}, "--activation-func-tanh-clamp-scale"),
        ({"moe_num_hash_layers": 1}, "--moe-num-hash-layers"),
        ({"wide_residual_num_streams": 2}, "--wide-residual"),
        ({"multi_latent_attention": True, "attention_latent_norm_epsilon": 0.1}, "--attention-latent-norm-epsilon"),
        ({"position_embedding_type": "new"}, "iter_0000020: position_embedding_type is 'new'"),
    ],
)
def test_saved_arguments_are_refused_like_a_run_config(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_model(with_arguments("llama_tp1", tmp_path, **arguments))


def test_saved_arguments_give_mlas_yarn(tmp_path):
    mla = {"multi_latent_attention": True, "group_query_attention": False, "rope_type": "yarn", "beta_fast": 16}
    step = with_arguments("llama_tp1", tmp_path, **mla, rotary_scaling_factor=4, original_max_position_embeddings=8192)
    rotary = open_model(step).config.model.rotary
    assert (rotary.original_positions, rotary.beta_fast) == (8192, 16)


def test_a_run_config_beside_the_arguments_adds_what_no_flag_can_say(tmp_path):
    step = with_arguments("llama_tp1", tmp_path, use_rope_scaling=True)
    model = {"rope_scaling": True, "rope_scaling_factor": 32, "transformer": {"softmax_scale": 0.25}}
    (step / "run_config.yaml").write_text(yaml.safe_dump({"model": model}))
    found = open_model(step).config.model
    assert (found.rotary.factor, found.attention_scale) == (32, 0.25)


def test_a_job_keeps_the_rope_factor_that_its_checkpoint_was_trained_with(tmp_path):
    step = with_arguments("llama_tp1", tmp_path, use_rope_scaling=True)
    (step / "run_config.yaml").write_text(yaml.safe_dump({"model": {"rope_scaling": True, "rope_scaling_factor": 32}}))
    words = [*flags("llama_tp1"), "--load", step, "--finetune", "--use-rope-scaling"]
    assert config_of(words, "--rope-scaling-factor 32").model.rotary.factor == 32


@pytest.mark.parametrize(
    ("text", "message"), [("", "it is empty"), ("model: gpt", "model is 'gpt'"), ("model:\n\ta: 1", "not valid YAML")]
)
def test_a_damaged_run_config_is_named_with_its_fault(text, message, tmp_path):
    step = as_bridges("llama_tp1", tmp_path)
    (step / "run_config.yaml").write_text(text)
    with pytest.raises(InputError, match=f"run_config.yaml.*{message}"):
        open_model(step)


def test_a_number_that_yaml_reads_as_text_is_a_number(tmp_path):
    assert (
        open_model(as_bridges("llama_tp1", tmp_path, {"layernorm_epsilon": "1e-6"})).config.model.norm_epsilon == 1e-6
    )


def test_a_job_takes_the_tanh_form_of_gelu_from_the_checkpoint(tmp_path):
    model = {"activation_func": {"_target_": "megatron.core.activations.fast_gelu"}, "bias_activation_fusion": False}
    words = [*flags("gpt_pp2"), "--load", as_bridges("gpt_pp2", tmp_path, model), "--no-load-optim"]
    assert config_of(words, "--use-checkpoint-args").model.activation == "gelu_tanh"


def write_ranks(file):
    tokens = [bytes([byte]) for byte in range(256)] + [token.encode() for token in recorded("tiktoken")["merged"]]
    file.parent.mkdir(exist_ok=True)
    file.write_text(
        json.dumps([{"rank": n, "token_bytes": base64.b64encode(x).decode()} for n, x in enumerate(tokens)])
    )
    return file


def with_tiktokenizer(file, more):
    words = [*TINY.split(), "--tokenizer-type", "TikTokenizer", "--tokenizer-model", str(file), *more.split()]
    return checked(Translation(words), None, read_tokenizer=True).config


@pytest.mark.parametrize("case", recorded("tiktoken")["cases"], ids=["v2", "v1"])
def test_a_tiktokenizer_gives_megatrons_ids(case, tmp_path):
    tokenizer = load_tokenizer(with_tiktokenizer(write_ranks(tmp_path / "vocab.json"), case["flags"]).data)
    texts = recorded("tiktoken")["texts"]
    assert (tokenizer.size, tokenizer.end, tokenizer.encode(texts)) == (case["size"], case["end"], case["ids"])
    assert [tokenizer.decode(ids, special=True) for ids in case["ids"]] == texts


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--vocab-size 5000", "between 1256 and 1271"),
        ("--vocab-size 1271 --tokenizer-special-tokens a a", "different tokens"),
        ("--vocab-size 1271 --tokenizer-special-tokens a", "has no </s>"),
    ],
)
def test_a_tiktokenizer_that_cannot_be_built_is_refused(more, message, tmp_path):
    with pytest.raises(InputError, match=message):
        with_tiktokenizer(write_ranks(tmp_path / "vocab.json"), more)


def test_a_stored_tiktokenizer_is_read_with_its_saved_arguments(tmp_path):
    arguments = {"tokenizer_type": "TikTokenizer", "tiktoken_pattern": "v1", "tiktoken_num_special_tokens": 12}
    step = as_bridges("llama_tp1", tmp_path, tokenizer=arguments | {"vocab_size": 275})
    write_ranks(step / "tokenizer/tokenizer.json")
    tokenizer = restore_tokenizer(open_model(step.parent).tokenizer)
    assert tokenizer.encode(recorded("tiktoken")["texts"][:2]) == recorded("tiktoken")["cases"][1]["ids"][:2]


def test_a_stored_tokenizer_serves_generation_and_a_job_whose_own_files_are_gone(tmp_path):
    arguments = {"tokenizer_type": "GPT2BPETokenizer", "vocab_file": "/elsewhere/v.json", "merge_file": "/elsewhere/m"}
    step = as_bridges("llama_tp1", tmp_path, tokenizer=arguments)
    (step / "tokenizer").mkdir()
    (step / "tokenizer/vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    (step / "tokenizer/merges.txt").write_text("#version: 0.2\na b\n")
    assert restore_tokenizer(open_model(step.parent).tokenizer).encode(["abba"]) == [[2, 1, 0]]
    words = list(map(str, [*flags("llama_tp1"), "--load", step.parent, "--use-checkpoint-args"]))
    assert checked(Translation(words), None, read_tokenizer=True).config.data.tokenizer == str(
        step / "tokenizer/vocab.json"
    )
    own = [*words[:-1], "--tokenizer-type", "GPT2BPETokenizer", "--merge-file", "/elsewhere/m", "--vocab-file"]
    config = checked(Translation([*own, "/elsewhere/v.json"]), None, read_tokenizer=True).config
    assert tokenizer_for(config, open_model(step)).encode(["abba"]) == [[2, 1, 0]]
    with pytest.raises(InputError, match="Cannot read the tokenizer /elsewhere/other"):
        checked(Translation([*own, "/elsewhere/other.json"]), None, read_tokenizer=True)
