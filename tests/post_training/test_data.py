"""Each objective reads its own shape of data, in any format, and names the objective that fits another."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxla.data.chat.preferences import prompt_and_answers
from mxla.errors import InputError
from mxla.training.resolving import resolve
from mxla.training.resume import Counters
from mxla.training.stages import stage_datasets
from tests.post_training.support import LENGTH, pairs, prompts, saved_rows
from tests.support import small

FORMATS = ("jsonl", "csv", "parquet")
SHAPES = {
    "cross_entropy": [{"prompt": "a", "completion": "b"}],
    "dpo": [{"prompt": "a", "chosen": "b", "rejected": "c"}],
    "grpo": [{"prompt": "a", "answer": "b"}],
}


def saved(folder, rows, kind):
    path = folder / f"rows.{kind}"
    if kind == "parquet":
        pa.parquet.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows)
    else:
        saved_rows(folder, rows)
    return str(path)


def opened(objective, path, **data):
    """A run's datasets or, under GRPO, its prompts."""
    grpo = {"grpo": {"reward": LENGTH, "max_new_tokens": 8}} if objective == "grpo" else {}
    data = {"paths": path, "validation_fraction": 0} | data
    config = small({"train": {"objective": objective, "seq_len": 256}, "data": data}, grpo)
    resolved = resolve(config, None, resumes=False, reads_files=True)
    return resolved.prompts or stage_datasets(resolved.config, Counters(), resolved.tokenizer)


def shown(datasets):
    rows = datasets.blends.sets[0].rows.size
    batch = datasets.batch(range(rows))
    return [text for row in range(rows) for text in datasets.row_as_text(batch, row)]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("objective", "fitting"), [(a, b) for a in SHAPES for b in SHAPES if a != b])
def test_another_shape_is_refused_with_its_objective(objective, fitting, kind, tmp_path):
    with pytest.raises(InputError, match=f"train.objective={fitting}"):
        opened(objective, saved(tmp_path, SHAPES[fitting], kind))


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_plain_text_is_refused(objective, tmp_path):
    (tmp_path / "a.txt").write_text("Hello")
    for path in (str(tmp_path / "a.txt"), saved_rows(tmp_path, ["Hello"])):
        with pytest.raises(InputError, match=r"train\.objective=cross_entropy"):
            opened(objective, path)
    with pytest.raises(InputError, match="token"):
        opened(objective, "mock")


@pytest.mark.parametrize("chat", [False, True])
def test_pairs_are_packed_whole_from_any_format(chat, tmp_path):
    rows = pairs(9, chat=chat)
    texts, *others = (shown(opened("dpo", saved(tmp_path, rows, kind), chat_template="plain")) for kind in FORMATS)
    assert others == [texts, texts] and len(texts) == 9
    for row in pairs(9):
        (text,) = (text for text in texts if row["rejected"].strip() in text)
        _, chosen, rejected = text.split(row["prompt"])
        assert f"{row['chosen'].strip()}<|endoftext|>⟧" in chosen and row["rejected"].strip() in rejected


def test_the_usual_spellings_of_a_pair_give_the_same_tokens(tmp_path):
    (row,) = pairs(1, chat=True)
    whole = {key: row["prompt"] + row[key] for key in ("chosen", "rejected")}
    text = row["prompt"][0]["content"]
    wanted = shown(opened("dpo", saved_rows(tmp_path, [row]), chat_template="plain"))
    spellings = [
        (whole, {}),
        (whole | {"prompt": text, "messages": whole["chosen"], "score_chosen": 9}, {}),
        (row | {"prompt": text}, {}),
        (
            {"q": row["prompt"], "a": row["chosen"][0], "b": row["rejected"][0]},
            {"prompt": "q", "chosen": "a", "rejected": "b"},
        ),
    ]
    for spelling, columns in spellings:
        assert shown(opened("dpo", saved_rows(tmp_path, [spelling]), chat_template="plain", columns=columns)) == wanted
    named = opened(
        "dpo", saved_rows(tmp_path, [{"prompt": "p", "a": "1", "b": "2"}]), columns={"chosen": "b", "rejected": "a"}
    )
    assert shown(named) == ["p⟦2<|endoftext|>⟧p⟦1<|endoftext|>⟧"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Why?", "chosen": "So.", "rejected": "So what."}, "data.columns.prompt=question"),
        ({"context": "2+2?", "chosen": "Sure, 4", "rejected": "Sorry"}, "data.columns.prompt=context"),
        ({"chosen": "Yes", "rejected": "No"}, "do not begin with one"),
        ({"prompt": "a", "chosen": "b", "rejected": [{"role": "assistant", "content": "c"}]}, "both texts"),
        ({"prompt": "a", "chosen": 1, "rejected": 2}, "not text"),
        ({"prompt": "a", "chosen": "b"}, r"no `rejected` answer.*data\.columns\.rejected=NAME"),
        ({"prompt": "a" * 130, "chosen": "b", "rejected": "c"}, "do not fit in train.seq_len=256"),
    ],
)
def test_an_unclear_pair_is_refused(row, message, tmp_path):
    with pytest.raises(InputError, match=message):
        opened("dpo", saved_rows(tmp_path, [row]))


def turn(role, content):
    return {"role": role, "content": content}


WHOLE_PROMPT = [turn("system", "S"), turn("user", "H"), turn("assistant", "R"), turn("user", "Do\n\nthis")]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"system": "S", "history": [["H", "R"]], "instruction": "Do", "input": "this"}, {}),
        ({"system": "S", "history": [["H", "R"]], "instruction": "Do", "input": "this"}, {"prompt": "instruction"}),
        ({"system": "S", "messages": WHOLE_PROMPT}, {}),
    ],
)
def test_no_part_of_a_prompt_is_lost_or_doubled(row, columns, kind, tmp_path):
    answers = {"chosen": "a", "rejected": "b"}
    options = {"chat_template": "plain", "columns": columns}
    wanted = shown(opened("dpo", saved_rows(tmp_path, [{"prompt": WHOLE_PROMPT} | answers]), chat_template="plain"))
    assert shown(opened("dpo", saved(tmp_path, [row | answers], kind), **options)) == wanted
    assert opened("grpo", saved(tmp_path, [row], kind), **options).training[0].content == WHOLE_PROMPT


def test_answers_that_repeat_the_question_keep_the_system_turn(tmp_path):
    prompt = [WHOLE_PROMPT[0], WHOLE_PROMPT[-1]]
    row = {"prompt": prompt} | {key: [prompt[1], turn("assistant", key)] for key in ("chosen", "rejected")}
    path = saved_rows(tmp_path, [row])
    (pair,) = shown(opened("dpo", path, chat_template="plain"))
    (example,) = shown(opened("cross_entropy", path, chat_template="plain", columns={"completion": "chosen"}))
    assert pair.startswith(example) and example.count("this") == example.count("system") == 1


def test_an_empty_system_text_still_means_a_chat(tmp_path):
    row = {"system": "", "prompt": "q", "chosen": "a", "rejected": "b"}
    assert shown(opened("dpo", saved_rows(tmp_path, [row]), chat_template="plain"))[0].startswith("user:")


@pytest.mark.parametrize(
    ("row", "message"),
    [({"prompt": WHOLE_PROMPT[:3]}, "ends with a reply"), ({"prompt": "a", "image": "a.png"}, "images")],
)
def test_a_prompt_with_its_answer_or_an_image_is_refused(row, message, tmp_path):
    with pytest.raises(InputError, match=message):
        opened("grpo", saved_rows(tmp_path, [row]), chat_template="plain")


@given(st.text("ab ", min_size=1).map(lambda x: f"x{x}"), st.text("ab "), st.text("ab "))
def test_an_implicit_prompt_loses_nothing(start, first, second):
    prompt, chosen, rejected = prompt_and_answers({"chosen": start + first, "rejected": start + second})
    assert (prompt + chosen, prompt + rejected) == (start + first, start + second) and len(prompt) >= len(start) - 1


@pytest.mark.parametrize("kind", FORMATS)
def test_prompts_keep_their_other_columns_and_hold_out_a_sample(kind, tmp_path):
    rows = [{"question": row["prompt"], "number": row["number"]} for row in prompts(40)]
    data = opened("grpo", saved(tmp_path, rows, kind), validation_fraction=0.25, columns={"prompt": "question"})
    numbers = [[int(prompt.columns["number"]) for prompt in side] for side in (data.training, data.validation)]
    assert sorted(numbers[0] + numbers[1]) == list(range(40)) and len(numbers[1]) == 10 and min(numbers[1]) < 20
    assert all(bytes(x.ids.tolist()).decode() == rows[int(x.columns["number"])]["question"] for x in data.training)
    epochs = [[data.at(30 * epoch + n, seed=0).where for n in range(30)] for epoch in (0, 1)]
    assert len(set(epochs[0])) == 30 and sorted(epochs[0]) == sorted(epochs[1]) and epochs[0] != epochs[1]


@pytest.mark.parametrize("objective", SHAPES)
def test_a_file_that_two_sources_share_is_refused(objective, tmp_path):
    path = saved_rows(tmp_path, SHAPES[objective])
    with pytest.raises(InputError, match="overlap: both hold"):
        opened(objective, [str(path), str(tmp_path)])


def test_a_system_text_that_the_prompt_repeats_is_given_once(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    path = saved_rows(tmp_path, [{"prompt": messages, "system": "Be brief.\n"}])
    (prompt,) = opened("grpo", path, chat_template="plain").training
    assert prompt.content == messages


def test_a_prompt_without_room_for_its_completion_is_refused_or_dropped(tmp_path):
    path = saved_rows(tmp_path, [{"prompt": "a" * 249}, {"prompt": "a" * 250}])
    with pytest.raises(InputError, match=r"1 examples that do not fit in train\.seq_len=256; the longest needs 257"):
        opened("grpo", path)
    assert [len(prompt.ids) for prompt in opened("grpo", path, overlong="drop").training] == [249]
    with pytest.raises(
        InputError, match=r"Lower grpo\.max_new_tokens, or raise train\.seq_len if the model allows it\.$"
    ):
        opened("grpo", saved_rows(tmp_path, [{"prompt": "a" * 250}]), overlong="drop")


def test_a_column_that_only_some_rows_have_is_none_in_the_others(tmp_path):
    path = saved_rows(tmp_path, [{"prompt": "a", "tests": "t"}, {"prompt": "b"}])
    assert [prompt.columns for prompt in opened("grpo", path).training] == [{"tests": "t"}, {"tests": None}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dpo.beta": 0.3}, "dpo.beta has no effect without train.objective=dpo"),
        (
            {"train.objective": "dpo", "lora.rank": 2, "checkpoint": {"start_from": "a", "take_over": "optimizer"}},
            "must start afresh",
        ),
        ({"train.objective": "distill"}, "needs a model as distill.teacher"),
        ({"train.objective": "dpo", "data.isolate_documents": False}, "does not go with"),
        ({"train.objective": "grpo", "grpo.group_size": 5}, "must divide by grpo.group_size=5"),
        ({"train.objective": "grpo", "grpo.epsilon_high": 0.28}, "no effect without iterations"),
        ({"train.objective": "grpo", "grpo.num_generations": 4}, "Did you mean grpo.group_size"),
    ],
)
def test_settings_that_do_not_fit_the_objective(settings, message):
    with pytest.raises(InputError, match=message):
        small(settings)
