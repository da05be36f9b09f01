"""Each common shape of fine-tuning data gives the tokens of the same conversation, in each kind of file."""

import pyarrow as pa
import pyarrow.parquet
import pytest

from mxla import InputError
from mxla.data.tokenizers.tokenizer import PLAIN_TEMPLATE
from tests.data.files import as_lines, prepared
from tests.data.test_formats import columns, table

QUESTION, ANSWER = "Add.\n\n2 and 2", "4"
MESSAGES = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
NAMED = {"prompt": "question", "completion": "answer"}
FURTHER_PARTS = {"system": "Be brief.", "history": [["Hi", "Hello"]], "reasoning": "So.", "tools": [{"name": "add"}]}
SHAPES = {
    "alpaca": ({"instruction": "Add.", "input": "2 and 2", "output": ANSWER, "text": "### Instruction"}, {}),
    "alpaca without input": ({"Instruction": QUESTION, "input": "", "output": ANSWER}, {}),
    "dolly": ({"instruction": "Add.", "context": "2 and 2", "response": ANSWER, "category": "qa"}, {}),
    "empty others": ({"prompt": "", "completion": "", "instruction": QUESTION, "output": ANSWER}, {}),
    "response": ({"prompt": QUESTION, "response": ANSWER}, {}),
    "named": ({"Question": QUESTION, "answer": ANSWER, "prompt": "another"}, NAMED),
    "swapped": ({"completion": QUESTION, "prompt": ANSWER}, {"prompt": "completion", "completion": "prompt"}),
    "named text": ({"text": QUESTION, "label": ANSWER}, {"prompt": "text", "completion": "label"}),
    "usual beside named": ({"prompt": QUESTION, "completion": ANSWER}, NAMED),
}


def files_of(row):
    return {
        "a.jsonl": as_lines([row]),
        "a.json": f"[{as_lines([row])}]",
        "a.parquet": columns(pa.parquet.ParquetWriter, [row]),
        "a.arrow": columns(pa.ipc.new_stream, [row]),
        "a.csv": table(row, [row.values()]),
    }


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("wanted"), {"a.jsonl": as_lines([{"messages": MESSAGES}])})


@pytest.mark.parametrize("shape", SHAPES)
def test_a_pair_is_the_same_conversation_under_any_names(shape, wanted, tmp_path):
    row, names = SHAPES[shape]
    for name, content in files_of(row).items():
        assert prepared(tmp_path / name[2:], {name: content}, columns=names) == wanted, name


@pytest.mark.parametrize(("key", "names"), [("conversation", {}), ("chat", {"messages": "chat"})])
def test_a_conversation_may_have_another_key(key, names, wanted, tmp_path):
    for name, content in list(files_of({key: MESSAGES, "turn": 1}).items())[:4]:
        assert prepared(tmp_path / name[2:], {name: content}, columns=names) == wanted, name


@pytest.mark.parametrize(("part", "cell"), FURTHER_PARTS.items())
def test_each_further_part_may_have_another_key(part, cell, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ tools or '' }}"
        + PLAIN_TEMPLATE.replace("message.content", "(message.reasoning_content or '') + message.content")
    )

    def tokens(name, **settings):
        row = {"prompt": QUESTION, "completion": ANSWER, name: cell}
        return prepared(tmp_path / name, {"a.jsonl": as_lines([row])}, chat_template=str(template), **settings)

    assert tokens("theirs", columns={part: "theirs"}) == tokens(part) != tokens("unread")


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"question": "a", "answer": "b"}, {}, "data.columns.prompt=question"),
        ({"question": "a", "reply": "b", "text": "c"}, {"columns": NAMED}, "only one of a prompt and a completion"),
        ({"instruction": "a", "output": 4}, {}, "Write it as a string"),
        ({"text": "a"}, {"columns": {"promt": "a"}}, "promt"),
        ({"text": "a"}, {"columns": {"prompt": "a", "completion": "A"}}, "the same column"),
        ({"text": "a"}, {"columns": NAMED, "text_key": "a"}, "no effect with text_key"),
    ],
)
def test_a_row_or_a_name_that_does_not_fit_is_refused(row, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, {"a.jsonl": as_lines([row])}, **settings)
