"""What the engine's shortcuts gain and cost, on a CPU, with a small published chat model."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.measure import Row, median_seconds
from mxla.inference.chat.wanted import Wanted
from mxla.inference.engine import Engine, SpeculationCounts
from mxla.inference.generator import Generator
from mxla.inference.requests import Request

_SMALL, _LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
_FLOAT32 = {"precision.compute": "float32"}
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "hobbies": {"items": {"type": "string"}}},
    "required": ["name", "age", "hobbies"],
    "additionalProperties": False,
}


def _tokens(engine: Engine, requests: Sequence[Request]) -> list[list[int]]:
    return [[token.id for token in answer.tokens] for answer in engine.complete(requests)]


def prefix_cache() -> Iterator[Row]:
    """32 requests of 16 new tokens each. Every round has a new salt, and so begins with nothing cached."""
    generator = Generator(_SMALL, _FLOAT32, "serve")
    cached, uncached = (generator.engine(1088, prefix_cache=x) for x in (True, False))
    own = np.random.default_rng(0).integers(100, 40_000, (32, 1024)).tolist()
    cases = (
        ("share 1,024 tokens", [own[0] + x[:16] for x in own[::-1]], 5, 1),
        ("share nothing", [x[:136] for x in own], 0.97, 3),
    )
    salts = map(str, itertools.count())
    for name, prompts, target, rounds in cases:
        found = {}

        def run(engine: Engine, prompts: list[list[int]] = prompts, found: dict = found) -> None:
            salt = next(salts)
            found[engine] = _tokens(engine, [Request(prompt, 16, cache_salt=salt) for prompt in prompts])

        ours, theirs = median_seconds(lambda: run(cached), lambda: run(uncached), calls=1, rounds=rounds)
        if found[cached] != found[uncached]:
            raise AssertionError("the prefix cache has changed the greedy tokens")
        yield Row(f"32 requests that {name}", "requests/s", 32 / ours, "no prefix cache", 32 / theirs, target)


def json_schema() -> Iterator[Row]:
    """Eight sampled replies, and as many free tokens for each."""
    generator = Generator(_SMALL, _FLOAT32, "serve")
    engine = generator.engine(256, slots=8)
    prompt = generator.prompts.of_chat([{"role": "user", "content": "Invent a person, as JSON."}])
    grammar = Wanted(answer_schema=_PERSON).grammar(generator.prompts.grammars)
    held = [Request(prompt.ids, 64, 0.8, seed=n, end_tokens=prompt.end_tokens, grammar=grammar) for n in range(8)]
    counts = list(map(len, _tokens(engine, held)))
    free = [
        dataclasses.replace(x, max_tokens=n, end_tokens=(), grammar=None) for x, n in zip(held, counts, strict=True)
    ]
    ours, theirs = median_seconds(lambda: _tokens(engine, held), lambda: _tokens(engine, free), calls=1, rounds=3)
    yield Row("8 replies held to a schema", "tokens/s", sum(counts) / ours, "free tokens", sum(counts) / theirs, 0.9)


def speculation() -> Iterator[Row]:
    """Greedy requests, one at a time. The tokens a pass are counted with speculation never paused."""
    generator = Generator(_LARGE, _FLOAT32, "serve")
    drafting, plain = (generator.engine(256, slots=1, draft=draft) for draft in (_SMALL, None))
    list(drafting.warm_up())  # Which shapes a request takes depends on when speculation pauses.
    tasks = "Write a Python function that tests whether a number is prime.", "Explain why the sky is blue."
    requests = [Request(generator.prompts.of_chat([{"role": "user", "content": x}]).ids, 96) for x in tasks]
    budget, drafting.budget = drafting.budget, None
    if _tokens(drafting, requests) != _tokens(plain, requests):
        raise AssertionError("speculation has changed the greedy tokens")
    counts = drafting.speculation
    yield Row("SmolLM2-360M with 135M", "tokens a pass", 1 + counts.accepted / counts.passes, "no draft", 1, 1.8)
    drafting.budget, drafting.speculation = budget, SpeculationCounts()
    ours, theirs = median_seconds(
        lambda: _tokens(drafting, requests), lambda: _tokens(plain, requests), calls=1, rounds=3
    )
    yield Row("SmolLM2-360M with 135M", "tokens/s", 192 / ours, "no draft", 192 / theirs, 0.95)
