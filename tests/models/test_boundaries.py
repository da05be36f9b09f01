"""Only a few folders may ask which family a model is of, or which letter a block has in a pattern."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import mxla
from mxla.config.families import FAMILY_NAMES
from mxla.config.hybrid import BLOCK_NAMES
from mxla.models.table import FAMILIES

SOURCE = Path(mxla.__file__).parent
FAMILY_ATTRIBUTES = {*FAMILY_NAMES, "masked"}  # Of `ModelConfig`. Each is true only for some families.
# These have attributes of the same names: the encoder's kernel, the ViT's mesh axis, a tile's attention mask.
NOT_MODELS = {"kernels", "layout", "key_tiles", "query_tiles", "self"}


def last_name(node):
    return getattr(node, "attr", getattr(node, "id", None))


def compared(node):
    """Returns all that a comparison or a `match` compares, with the items of tuples, lists and sets."""
    operands = []
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
    elif isinstance(node, ast.Match):
        operands = [node.subject]
    elif isinstance(node, ast.MatchValue):
        operands = [node.value]
    return [item for operand in operands for item in getattr(operand, "elts", [operand])]


def is_family_test(node):
    if isinstance(node, ast.Attribute):
        return node.attr in FAMILY_ATTRIBUTES and last_name(node.value) not in NOT_MODELS
    if isinstance(node, ast.ImportFrom):
        return node.module in [family.__module__ for family in FAMILIES.values()]
    names = {"bert", "t5", "retro", "vision"}  # Not "encoder" and "decoder", which also name parts of a model.
    return any(last_name(item) == "family" or getattr(item, "value", None) in names for item in compared(node))


def is_letter_test(node):
    if isinstance(node, ast.Call) and last_name(node.func) == "count":
        items = node.args
    elif isinstance(node, ast.Dict) and len(node.keys) > 1:  # A table by letter.
        items = node.keys
    else:
        items = compared(node)
    return any(isinstance(item, ast.Constant) and item.value in BLOCK_NAMES for item in items)


def places_outside(folders, is_test):
    return [
        f"{path.relative_to(SOURCE)}:{node.lineno}: {ast.unparse(node)}"
        for path in sorted(SOURCE.rglob("*.py"))
        if path.relative_to(SOURCE).parts[0] not in folders
        for node in ast.walk(ast.parse(path.read_text()))
        if is_test(node)
    ]


def test_general_code_asks_the_table_and_tests_no_family():
    assert places_outside({"config", "models", "formats"}, is_family_test) == []


def test_only_the_config_tests_pattern_letters():
    assert places_outside({"config"}, is_letter_test) == []


@pytest.mark.parametrize(
    ("is_test", "code"),
    [
        (is_family_test, "if config.model.bert: pass"),
        (is_family_test, "chunk = model.retro.chunk"),
        (is_family_test, "old.family == new.family"),
        (is_family_test, "kind in ('decoder', 'vision')"),
        (is_family_test, "from mxla.models.t5.family import T5"),
        (is_letter_test, "'M' in model.blocks"),
        (is_letter_test, "model.blocks.count('*')"),
        (is_letter_test, "{'*': Attention, '-': Mlp}"),
    ],
)
def test_such_a_test_is_found(is_test, code):
    assert any(map(is_test, ast.walk(ast.parse(code))))


def test_every_family_of_the_settings_is_in_the_table():
    assert FAMILIES.keys() == {"decoder", *FAMILY_NAMES}


def test_the_table_and_the_samples_need_no_flax():
    code = "import sys, mxla.models.table, mxla.models.tokenization; sys.exit('flax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
