"""The public interface, a line for each thing. A release may add lines to interface.txt, and never drops one.

Run this module to add the new lines.
"""

import inspect
import json
import typing
from pathlib import Path
from unittest import mock

import typer.main

import mxla
from mxla.cli.main import app
from mxla.config.root import fields, presets
from mxla.inference.server import app as server
from mxla.models.model import Model
from mxla.monitoring.plot import Plot
from mxla.planning.plans import Plan

PINNED = Path(__file__).with_name("interface.txt")
MEMBERS = {
    mxla.Config: "load override to_yaml",
    mxla.Run: "__init__ config metrics plot evaluate generate export",
    mxla.Trainer: "__init__ step evaluate save model",
    Model: "__call__ activations save",
    Plan: "shardings",
    Plot: "save",
}


def python():
    functions = {name: x for name in mxla.__all__ if not isinstance(x := getattr(mxla, name), type)}
    functions |= {f"{kind.__name__}.{x}": getattr(kind, x) for kind, names in MEMBERS.items() for x in names.split()}
    yield from (f"name {name}" for name in mxla.__all__)
    for name, function in functions.items():
        yield f"member {name}"
        for place, x in enumerate(inspect.signature(function).parameters.values() if callable(function) else ()):
            where = f"{place} " * (x.kind == x.POSITIONAL_OR_KEYWORD)
            yield from [f"argument {name} {where}{x.replace(annotation=x.empty)}"] * (x.name != "self")


def commands(command, name):
    yield f"command {name}"
    for x in command.params:
        words = "|".join(x.opts) if x.param_type_name == "option" else x.metavar or x.name
        yield f"option {name} {words}" + " required" * x.required + f" = {x.default}" * bool(x.default)
        kind = x.type_descriptor.annotation
        yield from (f"choice {name} {words} {own}" for own in typing.get_args(kind) if isinstance(own, str))
    for word, own in getattr(command, "commands", {}).items():
        yield from commands(own, f"{name} {word}")


def settings():
    yield from (f"preset {name}" for name in presets())
    for name, field in fields():
        if field.description:
            yield f"setting {name}" + ("" if field.is_required() else f" = {json.dumps(field.default)}")
            options = typing.get_args(field.annotation)
            options += tuple(x for option in options if type(None) in options for x in typing.get_args(option))
            yield from (f"choice {name} {x}" for x in options if isinstance(x, str))


def routes():
    stand_ins = [mock.MagicMock() for _ in inspect.signature(server.make_app).parameters]
    for route in server.make_app(*stand_ins).routes:
        yield from (f"route {method} {route.path}" for method in route.methods)


def interface():
    return {*python(), *commands(typer.main.get_command(app), "mxla"), *settings(), *routes()}


def test_nothing_that_was_released_has_gone_or_changed():
    assert sorted(set(PINNED.read_text().splitlines()) - interface()) == []


def test_all_that_is_public_is_pinned():
    assert sorted(interface() - set(PINNED.read_text().splitlines())) == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{x}\n" for x in sorted(interface() | set(PINNED.read_text().splitlines()))))
