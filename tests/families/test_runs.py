"""Each family through the one trainer, checkpoint format and command line."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import mxla
from mxla.api.evaluation import evaluate
from mxla.api.exporting import export_model
from mxla.api.show import batch_as_text
from mxla.errors import InputError
from mxla.inference.generation import generate
from mxla.inference.generator import Generator
from mxla.retrieval.database import find_neighbours
from tests import pretrained
from tests.data.files import byte_pairs, save
from tests.families.cases import FAMILIES, asked, config_of, noise, pictures, prose, write_lines
from tests.families.oracles import CLIP, make, opened, randomized
from tests.support import assert_identical, exhaustive, weights, whole_state

ONE_LAYER = {
    "bert": {"layers": 1},
    "t5": {"layers": 1, "encoder.layers": 1},
    "retro": {"layers": 1, "retro": {"layers": 0, "encoder_layers": 1}},
    "vision": {"layers": 1, "vision": {"layers": 1, "image_token": None}},
}
# It reads only lists of parts, and puts images first, as the published LLaVA models' do.
OF_PARTS = (
    "{% for m in messages %}{{ m.role | upper }}: {% for x in m.content | selectattr('type', '==', 'image') %}<image>\n"
    "{% endfor %}{% for x in m.content | selectattr('type', '==', 'text') %}{{ x.text }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dropout"),
    [case if case == ("bert", False) else exhaustive(*case) for case in itertools.product(FAMILIES, (False, True))],
)
def test_a_run_resumes_exactly(family, dropout, embedder, tmp_path):
    data = pictures(tmp_path) if family == "vision" else prose(tmp_path, 8)
    if family == "retro":
        data, _ = find_neighbours(
            [data], str(tmp_path / "a"), tokenizer="bytes", embedder=embedder, chunk=4, neighbours=3
        )
    own = {"model": ONE_LAYER[family] | {"vocab_size": None}, "data": {"paths": data, "validation_fraction": 0.2}}
    config = config_of(family, own, {"train": {"steps": 6, "batch_size": 8, "seq_len": 32}}, dropout=dropout)
    whole = mxla.train(config, out=tmp_path / "whole")
    mxla.train(config, out=tmp_path / "parts", overrides={"train.stop_every": 4})
    parts = mxla.train(out=tmp_path / "parts", overrides={"train.stop_every": None})
    assert [row["loss"] for row in parts.metrics] == [row["loss"] for row in whole.metrics]
    assert whole.metrics[-1]["loss"] < whole.metrics[0]["loss"] and whole.metrics[-1]["tflops_per_device"] > 0
    assert_identical(*(whole_state(mxla.Trainer(config, out=run.path)) for run in (parts, whole)))
    assert evaluate(whole.path, [])["loss"] == pytest.approx(whole.metrics[-1]["eval_loss"], rel=1e-5)
    assert "⟦" in "".join(batch_as_text(whole.path, 1))


def test_t5_writes_and_scores_as_transformers_does(tmp_path):
    theirs = make("t5-gated", tmp_path / "in")
    save(byte_pairs(), tmp_path / "in", eos_token="<|endoftext|>")
    export_model(tmp_path / "in", tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    given = tokenizer("one two three", return_tensors="pt")
    wanted = theirs.generate(**given, max_new_tokens=9, do_sample=False, use_cache=False)[0, 1:].tolist()
    assert generate(tmp_path / "in", "one two three", max_new_tokens=9, temperature=0, seed=0).tokens == wanted
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "one two three", "completion": "four"}])
    loss = theirs(**given, use_cache=False, labels=tokenizer("four", return_tensors="pt").input_ids).loss.item()
    found = evaluate(tmp_path / "in", [path], {"model.encoder.seq_len": 16, "parallel.data": 1})
    assert (found["loss"], found["answers"], found["accuracy"]) == (pytest.approx(loss, rel=1e-5), 1, 0)


@pytest.mark.parametrize("layout", [{}, exhaustive({"parallel": {"tensor": 2, "vision_tensor": 1}})], ids=str)
def test_a_llava_of_two_published_parts_answers_as_its_export_does(layout, tmp_path):
    pretrained.make("llama", tmp_path / "text")
    (tmp_path / "text/chat_template.jinja").write_text(OF_PARTS)
    both = transformers.CLIPConfig(vision_config=CLIP, text_config=CLIP | {"model_type": "clip_text_model"})
    vit = randomized(transformers.CLIPModel(both))
    vit.save_pretrained(tmp_path / "vit")
    settings = {
        "checkpoint.vision_from": tmp_path / "vit",
        "model.vision.images": 2,
        "train": {"steps": 2, "seq_len": 64, "batch_size": 2, "frozen": "encoder"},
        "lora.rank": 2,
        "optimizer.lr": 0.05,
        "parallel.data": 1,
        "eval.every": 0,
    }
    run = mxla.train(start_from=tmp_path / "text", data=pictures(tmp_path), out=tmp_path / "run", overrides=settings)
    adapted = {name.split(".")[0] for name in weights(mxla.Trainer(run.config, out=run.path)) if ".adapter." in name}
    assert adapted == {"layers"}
    theirs = opened("LlavaForConditionalGeneration", run.export(tmp_path / "out"))
    assert torch.equal(
        theirs.model.vision_tower.embeddings.class_embedding, vit.vision_model.embeddings.class_embedding
    )

    paths = [noise(tmp_path / "a.png", 30, 21), noise(tmp_path / "b.png", 8, 13)]
    turn = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "What?"}]
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    text = processor.apply_chat_template([{"role": "user", "content": turn}], add_generation_prompt=True)
    given = processor(list(map(Image.open, paths)), text, return_tensors="pt")
    wanted = theirs.generate(
        **given, max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    for model in (run.path, tmp_path / "out")[: 1 + (not layout)]:
        found = generate(model, "What?", images=paths, max_new_tokens=6, temperature=0, seed=0, overrides=layout)
        np.testing.assert_allclose(found.logprobs, [x.log_softmax(-1).max() for x in wanted.logits], atol=1e-4)
        assert found.tokens == wanted.sequences[0, given.input_ids.shape[1] :].tolist()


@pytest.mark.parametrize("layout", [{}, exhaustive({"tensor": 2, "context": 2, "pipeline": 2})], ids=str)
def test_accuracy_counts_the_replies_that_greedy_decoding_would_give(layout, tmp_path):
    noise(tmp_path / "a.png")
    lines = [asked("<image>", "yes", image="a.png"), asked("Sure?", "no")]
    own = {"model": ONE_LAYER["vision"] | {"vocab_size": None}, "train": {"steps": 40, "batch_size": 2, "seq_len": 64}}
    config = config_of(
        "vision",
        own,
        {
            "data": {"paths": write_lines(tmp_path / "a.jsonl", lines), "validation_fraction": 0},
            "optimizer.min_lr": 0.01,
        },
    )
    run = mxla.train(config, out=tmp_path / "run")
    twice = {"conversations": lines[1]["conversations"] + asked("", "wrong")["conversations"]}
    lines += [asked("<image>", "yet", image="a.png"), asked("Sure?", "n"), asked("Sure?", "xo"), twice]
    found = evaluate(run.path, [write_lines(tmp_path / "b.jsonl", lines)], {"parallel": {"data": 1} | layout})
    assert (found["answers"], found["accuracy"]) == (7, 3 / 7)


@pytest.mark.parametrize(
    ("case", "action", "message"),
    [
        ("bert", lambda x: Generator(x, (), "generate"), "BERT fills gaps, and writes no text"),
        ("t5", lambda x: Generator(x, (), "serve"), "The server runs decoders only, and this is T5"),
        ("t5", lambda x: export_model(x, x / "a", quantize="int8"), "Only a decoder can be quantized"),
        ("t5", lambda x: mxla.plan("tiny-t5", gpus="8xH100"), "The planner knows decoders and BERT"),
        (
            "t5",
            lambda x: generate(x, "a", images=["a.png"], max_new_tokens=1, temperature=0, seed=0),
            "--image needs a vision",
        ),
        (
            "llava",
            lambda x: generate(x, "a", images=["a.png"], max_new_tokens=1, temperature=0, seed=0),
            "there is no image 'a.png'",
        ),
    ],
)
def test_what_a_family_cannot_do_is_said(case, action, message, tmp_path):
    make(case, tmp_path)
    save(byte_pairs(), tmp_path, eos_token="<|endoftext|>")
    with pytest.raises(InputError, match=message):
        action(tmp_path)


@pytest.mark.exhaustive
def test_the_manuals_example_answers_unseen_questions(tmp_path):
    root = Path(mxla.__file__).parents[1]
    commands = (root / "docs/vision.md").read_text().split("```sh\n")[1].partition("```")[0]
    (tmp_path / "examples").symlink_to(root / "examples")
    setting = f'set -e; export PATH="{Path(sys.executable).parent}:$PATH" JAX_NUM_CPU_DEVICES=1\n'
    printed = subprocess.run(
        ["bash", "-c", setting + commands], cwd=tmp_path, check=True, capture_output=True, text=True
    )
    assert evaluate(tmp_path / "runs/shapes", [str(tmp_path / "shapes/test.jsonl")])["accuracy"] > 0.9
    assert printed.stdout.splitlines()[-1] == "blue"
