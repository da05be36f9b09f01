"""The manual's example: an instruction model learns a fact, and tells it in transformers."""

import pytest
import transformers

from tests.commands import mxla_command
from tests.data.files import as_lines, write
from tests.pretrained import opened
from tests.published.fetch import INSTRUCT
from tests.support import exhaustive

pytestmark = pytest.mark.published
FACTS = {
    "What is the name of our build server?": "Our build server is called Quillfeather.",
    "Which port does the staging database use?": "The staging database listens on port 6174.",
}


@pytest.mark.parametrize(
    "method", [exhaustive(["optimizer.lr=1e-4"]), ["lora.rank=8", "optimizer.lr=1e-3"]], ids=["full", "lora"]
)
def test_a_fine_tuned_export_answers_with_what_it_was_taught(method, tmp_path):
    (data,) = write(tmp_path, {"chat.jsonl": as_lines([{"prompt": q, "completion": a} for q, a in FACTS.items()])})
    settings = ["train.steps=15", "train.seq_len=128", "train.batch_size=1", "data.validation_fraction=0", *method]
    for command in (
        ["train", "--from", INSTRUCT, "--data", data, "--out", tmp_path / "run", *settings],
        ["export", tmp_path / "run", tmp_path / "hf"],
    ):
        result = mxla_command(*command, JAX_NUM_CPU_DEVICES="1")
        assert result.returncode == 0, result.stderr
    model, tokenizer = opened(tmp_path / "hf"), transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    for question, answer in FACTS.items():
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**prompt, max_new_tokens=30)[0, prompt.input_ids.shape[1] :]
        assert tokenizer.decode(new) == answer + "<|im_end|>"
