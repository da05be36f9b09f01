"""A real server on loopback, through the official client and through bare sockets."""

import concurrent.futures
import contextlib
import functools
import http.client
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from typing import Annotated, Literal

import jax
import numpy as np
import openai
import pydantic
import pytest
import scipy.special
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from mxla.errors import InputError, JobError
from mxla.formats.opening import start_from
from mxla.inference.generation import generate
from mxla.inference.generator import Generator
from mxla.inference.grammar import Matcher
from mxla.inference.server.bodies import ServedModel
from mxla.inference.server.listening import Server, listen
from tests.commands import mxla_command
from tests.data.files import byte_pairs
from tests.inference.engines import engine_for
from tests.pretrained import greedy, logits, make

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.
KEY, PROMPT, PAIRS = "k3y", "one two, thanks", byte_pairs()
IDS = PAIRS.encode(PROMPT).ids
GREEDY = {"model": "any", "prompt": PROMPT, "max_tokens": 12, "temperature": 0}
CHAT, HELLO = "/v1/chat/completions", {"role": "user", "content": "Hello"}
MALFORMED = {
    b'{"prompt": ': "not JSON",
    b"\xff\xfe\x00": "not JSON",
    b"[" * 100_000: "not JSON",
    b"[]": "JSON object",
    b"{}": "prompt: Field required",
    b'{"prompt": "a", "temperature": NaN}': "temperature",
    b'{"prompt": "a", "max_tokens": "3"}': "max_tokens",
    b'{"prompt": "a", "max_token": 3}': "max_token: This field is not supported",
    b'{"prompt": "a", "\\ud800": 3}': "",
    b'{"prompt": "a", "presence_penalty": 3}': "presence_penalty",
    b'{"prompt": "a", "best_of": 2}': "best_of is not supported",
    b'{"prompt": "a", "logit_bias": {"341": 1}}': "logit_bias has the token 341",
    b'{"prompt": "a", "logit_bias": {"a": 1}}': "give token ids",
    b'{"prompt": "a", "stop_token_ids": [-1]}': "stop_token_ids has the token -1",
    b'{"prompt": "a", "min_tokens": 17}': "min_tokens=17",
    b'{"prompt": "a", "stop": [""]}': "stop",
    b'{"prompt": "a", "logprobs": 21}': "logprobs",
    b'{"prompt": "\\ud800"}': "not UTF-8",
    b'{"prompt": []}': "no token",
    b'{"prompt": [1, "a"]}': "list of token ids",
    b'{"prompt": [[1], [5, 341]]}': "token 341 at 1",
    b'{"prompt": "a", "n": 100}': "100 sequences",
    b'{"prompt": "a", "max_tokens": 400, "stream": true}': "context is 400",
    json.dumps({"prompt": [1] * 400}).encode(): "context is 400",
    json.dumps({"prompt": "a " * 500_000}).encode(): "1,000,000 characters",
}


class Running:
    def __init__(self, generator, engine, key=KEY):
        self.engine, listener = engine, listen("127.0.0.1", 0)
        self.port = listener.getsockname()[1]
        self.server = Server(engine, ServedModel("m/1", generator.prompts, 400), queued=60, api_key=key)
        self.ended = concurrent.futures.ThreadPoolExecutor(1).submit(self.server.serve_on, listener)
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=KEY, max_retries=0)

    def send(self, body, path="/v1/completions", method="POST", key=KEY, headers=()):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {"Authorization": f"Bearer {key}", **dict(headers)}
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        return connection

    def ask(self, *arguments, **options):
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            content = response.read()
        return response.status, json.loads(content) if content[:1] == b"{" else content.decode()

    def metrics(self):
        families = text_string_to_metric_families(self.ask(None, "/metrics", "GET")[1])
        return {(x.name.removeprefix("mxla_"), *x.labels.values()): x.value for y in families for x in y.samples}

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metrics().get(name) != value:
            assert time.monotonic() < deadline, self.metrics()
            time.sleep(0.02)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, make("llama", folder)


@pytest.fixture(scope="module")
def running(model):
    generator = Generator(model[0], (), "serve")
    sizes = {"length": 400, "page": 16, "pages": 26, "ahead": True, "tokenizer": generator.prompts.tokenizer}
    engine = engine_for(
        generator.config,
        lambda sharded_model: start_from(generator._source, generator.config.model, sharded_model),
        **sizes,
    )
    list(engine.warm_up())
    found = Running(generator, engine)
    yield found
    found.server.should_exit = True
    found.ended.result(60)


def test_a_completion_is_transformers_whole_or_streamed(running, model):
    wanted, create = PAIRS.decode(greedy(model[1], IDS, 12)), running.client.completions.create
    reply = create(**GREEDY)
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.model) == (wanted, "length", "m/1")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        len(IDS),
        12,
        len(IDS) + 12,
    )
    *chunks, last = create(**GREEDY, stream=True, stream_options={"include_usage": True}, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == PROMPT + wanted and last.usage == reply.usage
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 11 + ["length"]
    stop = re.search("[^\ufffd]{2}", wanted[2:])[0]
    (stopped,) = create(**GREEDY, stop=["never", stop]).choices
    assert (stopped.text, stopped.finish_reason) == (wanted.partition(stop)[0], "stop")
    assert [card.id for card in running.client.models.list()] == ["m/1"] == [running.client.models.retrieve("m/1").id]


@pytest.mark.parametrize("count", [0, 1])
def test_echo_scores_prompts_of_token_ids_as_an_evaluation_harness_asks(running, model, count):
    prompts = [IDS * 4, IDS[:1]]
    reply = running.client.completions.create(
        **GREEDY | {"prompt": prompts, "max_tokens": count}, echo=True, logprobs=1
    )
    for ids, choice in zip(prompts, reply.choices, strict=True):
        found, ids = choice.logprobs, ids + (greedy(model[1], ids, 1) if count else [])
        wanted = scipy.special.log_softmax(logits(model[1], [ids])[0, :-1], axis=-1)
        assert found.token_logprobs[0] is found.top_logprobs[0] is None and choice.text == PAIRS.decode(ids, False)
        assert found.token_logprobs[1:] == pytest.approx(wanted[range(len(wanted)), ids[1:]], abs=1e-4)
        assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(wanted.max(axis=1), abs=1e-4)
        assert found.tokens == [PAIRS.decode([token], False) for token in ids]
        assert found.text_offset == [len(PAIRS.decode(ids[:n])) for n in range(len(ids))]


def test_special_tokens_in_a_prompt_keep_their_places(running):
    prompt = "<|im_start|>user\nHello<|im_end|>\n"
    (choice,) = running.client.completions.create(
        **GREEDY | {"prompt": prompt, "max_tokens": 0}, echo=True, logprobs=0
    ).choices
    assert choice.logprobs.text_offset == [start for start, _ in PAIRS.encode(prompt).offsets]
    for settings in ({}, {"add_BOS": True}):
        assert running.ask({"prompts": [prompt], "tokens_to_generate": 0} | settings, "/api", "PUT")[1]["text"] == [
            prompt
        ]


def test_a_port_is_taken_while_the_model_loads():
    with listen("127.0.0.1", 0) as first, pytest.raises(InputError, match="Cannot listen"):
        listen(*first.getsockname())


def test_a_chat_goes_through_the_template(running, model):
    text = "<|im_start|>system\nFine<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    messages = [
        {"role": "developer", "content": "Fine"},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    ]
    asked = {"model": "m/1", "messages": messages, "max_completion_tokens": 9, "temperature": 0}
    wanted = PAIRS.decode(greedy(model[1], PAIRS.encode(text).ids, 9))
    (choice,) = running.client.chat.completions.create(**asked, logprobs=True, top_logprobs=3).choices
    assert (choice.message.role, choice.message.content, len(choice.logprobs.content)) == ("assistant", wanted, 9)
    assert all(len(x.top_logprobs) == 3 and x.top_logprobs[0].logprob == x.logprob for x in choice.logprobs.content)
    with running.client.chat.completions.stream(**asked | {"max_completion_tokens": 99}, stop=wanted[-1]) as stream:
        assert stream.get_final_completion().choices[0].message.content == wanted.partition(wanted[-1])[0]
    for wrong in (
        {"messages": [{"role": "user"}]},
        {"tools": [{"type": "function"}]},
        {"tools": [{"function": {"name": "a", "parameters": {"type": "array"}}}]},
        {"top_logprobs": 1},
    ):
        with pytest.raises(openai.BadRequestError):
            running.client.chat.completions.create(**asked | wrong)


def test_penalties_and_biases_are_openais_and_transformers(running, model):
    bias = {IDS[0]: 3, 17: -100}
    tokens = list(IDS)
    for _ in range(20):
        scores = logits(model[1], [tokens])[0, -1]
        scores[list(bias)] += list(bias.values())
        scores = transformers.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([tokens]), torch.tensor(scores[None]))
        counts = np.bincount(np.array(tokens[len(IDS) :], int), minlength=341)
        tokens.append(int((scores[0].numpy() - 0.6 * counts + 1.5 * (counts > 0)).argmax()))
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.6, "presence_penalty": -1.5, "logit_bias": bias}
    reply = running.ask(GREEDY | options | {"max_tokens": 20, "n": 2, "logprobs": 0})[1]
    wanted = [PAIRS.decode([token], False) for token in tokens[len(IDS) :]]
    assert [choice["logprobs"]["tokens"] for choice in reply["choices"]] == [wanted] * 2
    assert generate(model[0], PROMPT, max_new_tokens=20, seed=0, temperature=0, **options).tokens == tokens[len(IDS) :]


def test_stop_tokens_end_a_text_but_not_before_min_tokens(running):
    def length(**options):
        reply = running.ask(GREEDY | {"logit_bias": {"70": 100}, "stop_token_ids": [70]} | options)[1]
        return reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]

    assert [length(), length(min_tokens=5), length(min_tokens=12)] == [(1, "stop"), (6, "stop"), (12, "length")]


def test_fields_that_ask_for_nothing_are_accepted(running):
    nothing = {
        "min_p": 0,
        "presence_penalty": 0,
        "repetition_penalty": 1,
        "logit_bias": {},
        "min_tokens": 0,
        "best_of": 1,
    }
    nothing |= {"stop_token_ids": [], "response_format": {"type": "text"}, "use_beam_search": False, "logprobs": False}
    assert running.ask(GREEDY | nothing)[1]["choices"] == running.ask(GREEDY)[1]["choices"]
    chat = {
        "messages": [HELLO],
        "max_tokens": 1,
        "tools": [],
        "reasoning_effort": "none",
        "tool_choice": "auto",
        "parallel_tool_calls": False,
    }
    assert running.ask(chat | nothing, CHAT)[0] == 200


def test_tokens_and_their_true_bytes(running):
    assert running.ask({"prompt": PROMPT}, "/tokenize")[1]["tokens"] == IDS
    ids = running.ask({"messages": [HELLO]}, "/tokenize")[1]["tokens"]
    text = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert running.ask({"tokens": ids}, "/detokenize")[1] == {"prompt": text}
    assert running.ask({"tokens": [341]}, "/detokenize")[0] == running.ask({}, "/tokenize")[0] == 400
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "\u4e16\U0001f642"}}}
    (choice,) = running.client.chat.completions.create(
        model="", messages=[HELLO], logprobs=True, response_format=schema
    ).choices
    assert (
        b"".join(bytes(x.bytes) for x in choice.logprobs.content[:-1]).decode()
        == choice.message.content
        == '"\u4e16\U0001f642"'
    )


def test_usage_counts_the_cached_tokens(running):
    def cached(**options):
        asked = GREEDY | {"prompt": list(range(100, 140)), "n": 2} | options
        reply = running.client.completions.create(**asked)
        return (list(reply)[-1] if options else reply).usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached(), cached(stream=True, stream_options={"include_usage": True})] == [0, 32, 32]


class Stop(pydantic.BaseModel, extra="forbid"):
    city: Annotated[str, pydantic.Field(max_length=5)]
    days: Annotated[int, pydantic.Field(ge=1, le=30)]
    by: Literal["train", "ship"] | None


class Trip(pydantic.BaseModel, extra="forbid"):
    stops: Annotated[list[Stop], pydantic.Field(min_length=1, max_length=2)]


def test_every_reply_of_a_random_model_fits_its_schema(running, model):
    asked = {"model": "", "messages": [HELLO], "n": 8, "seed": 0, "temperature": 2}
    trips = [x.message.parsed for x in running.client.chat.completions.parse(**asked, response_format=Trip).choices]
    assert len({trip.model_dump_json() for trip in trips}) == 8
    Trip.model_validate_json(
        generate(model[0], "", max_new_tokens=200, seed=0, json_schema=Trip.model_json_schema()).text
    )


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "go"}}])
def test_a_forced_call_is_the_same_whole_and_streamed(running, choice):
    parameters = {"properties": {"days": {"enum": [1, 2, 3]}}, "required": ["days"]}
    tools = [{"type": "function", "function": {"name": "go", "parameters": parameters}}]
    asked = {
        "model": "",
        "messages": [HELLO],
        "seed": 0,
        "tools": tools,
        "tool_choice": choice,
        "parallel_tool_calls": False,
    }
    (whole,) = running.client.chat.completions.create(**asked).choices
    with running.client.chat.completions.stream(**asked) as stream:
        (streamed,) = stream.get_final_completion().choices
    (call,), (again,) = whole.message.tool_calls, streamed.message.tool_calls
    assert (whole.finish_reason, streamed.finish_reason, whole.message.content) == ("tool_calls", "tool_calls", None)
    assert call.function.arguments == again.function.arguments and call.id != again.id
    assert call.function.name == "go" and json.loads(call.function.arguments)["days"] in (1, 2, 3)


def test_a_schema_that_cannot_be_enforced_is_refused(running):
    deep = functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(70), {})
    wrong = {
        "Invalid type": {"type": "text"},
        "uniqueItems": {"type": "array", "uniqueItems": True},
        "nowhere": {"$ref": "#/$defs/nowhere"},
        "regex": {"type": "string", "pattern": "("},
        "minimum": {"type": "integer", "minimum": 2, "maximum": 1},
        "levels deep": deep,
        "too complex": {"$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}, "$ref": "#/$defs/0"},
        "characters": {"enum": list(range(50_000))},
    }
    for cause, schema in wrong.items():
        status, reply = running.ask(
            GREEDY | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
        )
        assert status == 400 and cause in reply["error"]["message"], reply


def test_a_slow_or_failing_grammar_holds_up_its_own_request_alone(running, monkeypatch):
    gate = threading.Event()

    def slow(_, tokens):
        if tokens:
            assert gate.wait(60)
            raise InputError("too costly")
        return np.full(11, 2**32 - 1, np.uint32), False

    monkeypatch.setattr(Matcher, "allowed_after", slow)
    with contextlib.closing(running.send(GREEDY | {"response_format": {"type": "json_object"}})) as held:
        running.wait_for(("sequences_running",), 1)
        assert running.ask(GREEDY)[0] == 200
        gate.set()
        response = held.getresponse()
        assert response.status == 400 and b"too costly" in response.read()


def test_seeds_repeat_and_choices_differ(running):
    def texts(**options):
        return [x.text for x in running.client.completions.create(**GREEDY | {"temperature": 1} | options).choices]

    three = texts(seed=-5, n=3)
    assert len(set(three)) == 3 and three[:1] == texts(seed=-5) != texts(seed=5) and texts() != texts()
    assert texts(top_p=0) == texts(extra_body={"top_k": 1}) == texts(temperature=0)


def test_megatrons_route_returns_prompts_with_their_segments_and_logprobs(running, model):
    body = {"prompts": [PROMPT, "two"], "tokens_to_generate": 5, "top_k": 1, "logprobs": True, "add_BOS": True}
    status, reply = running.ask(body, "/api", "PUT")
    ids = [0, *IDS, *greedy(model[1], [0, *IDS], 5)]
    wanted = scipy.special.log_softmax(logits(model[1], [ids])[0, :-1], axis=-1)[range(len(ids) - 1), ids[1:]]
    assert status == 200 and reply["text"][0] == PAIRS.decode(ids) and reply["text"][1].startswith("two")
    assert len(reply["segments"][0]) == len(ids) and reply["logprobs"][0] == pytest.approx(wanted, abs=1e-4)
    assert running.ask(body | {"beam_width": 2}, "/api", "PUT")[0] == 400


def test_bad_requests_get_openais_errors(running):
    def refusal(*arguments, **options):
        status, reply = running.ask(*arguments, **options)
        assert reply["error"].keys() == {"message", "type", "param", "code"}
        return status, reply["error"]["message"]

    for body, message in MALFORMED.items():
        status, found = refusal(body)
        assert status == 400 and message in found, found
    assert refusal(b" " * (8 * 2**20 + 1))[0] == refusal(iter([b" " * 2**20] * 9))[0] == 413
    assert [refusal(None, path, "GET")[0] for path in ("/docs", "/v1/completions", "/v1/models/x")] == [404, 405, 404]
    assert (
        {refusal(GREEDY, key=key)[0] for key in ("", "k3", "é")} == {refusal(None, "/metrics", "GET", "")[0]} == {401}
    )
    assert running.ask(None, "/health", "GET", key="") == (200, {"status": "ok"})


def test_a_full_queue_refuses_at_once_and_clients_that_leave_empty_it(running):
    before, gate = running.metrics().get(("sequences_total", "cancelled"), 0), threading.Event()
    running.server.service._commands.put(lambda: gate.wait(60))
    long = GREEDY | {"max_tokens": 390, "n": 32, "ignore_eos": True}
    with contextlib.closing(running.send(long)), contextlib.closing(running.send(long | {"stream": True})):
        while running.server.service._num_open < 64:
            time.sleep(0.01)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            running.client.completions.create(**GREEDY)
    while running.server.service._num_open:
        time.sleep(0.01)
    gate.set()
    running.wait_for(("sequences_total", "cancelled"), before + 64)
    assert running.ask(GREEDY)[0] == 200


def test_200_requests_from_32_clients_end_rightly_with_all_pages_free_and_no_compiling(running, model, caplog):
    rng, before = random.Random(0), running.metrics()
    prompts = [[*rng.choices(range(341), k=size), IDS[0]] for size in (0, 14, 15, 16, 90, 150, 199)]
    wanted = [PAIRS.decode(greedy(model[1], prompt, 40)) for prompt in prompts]

    def client(number):
        kind, body = number % 5, GREEDY | {"prompt": prompts[number % 7], "max_tokens": 40}
        if kind == 0:
            return running.ask(list(MALFORMED)[number // 5 % len(MALFORMED)])[0] == 400
        if kind == 1:
            with contextlib.closing(
                running.send(body | {"max_tokens": 200, "ignore_eos": True, "stream": number % 2 == 0})
            ) as leaving:
                return number % 2 or leaving.getresponse().readline().startswith(b"data: {")
        reply = running.client.completions.create(**body, stream=kind == 2)
        assert "".join(x.choices[0].text for x in (reply if kind == 2 else [reply])) == wanted[number % 7]
        return True

    jax.config.update("jax_log_compiles", True)  # Its context manager would hold for this thread alone.
    try:
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            assert all(list(pool.map(client, range(200))))
        running.wait_for(("sequences_running",), 0)
    finally:
        jax.config.update("jax_log_compiles", False)
    after = running.metrics()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert after[("pages_free",)] == after[("pages",)] == 26 and after[("sequences_waiting",)] == 0
    assert grown["refusals_total", "400"] == 40 and grown["sequences_total", "cancelled"] >= 20
    assert grown[("preemptions_total",)] > 0 == grown[("compiled_steps",)] and not caplog.text


def test_a_failed_engine_answers_its_clients_and_stops_the_server(model, monkeypatch):
    generator = Generator(model[0], (), "serve")
    engine = engine_for(
        generator.config, lambda sharded_model: start_from(generator._source, generator.config.model, sharded_model)
    )
    monkeypatch.setattr(engine.runner, "_launch", lambda rows, batch: 1 / 0)
    broken = Running(generator, engine)
    assert broken.ask(GREEDY)[0] == 503
    with pytest.raises(JobError, match="division by zero"):
        broken.ended.result(60)


def test_the_command_serves_on_loopback_until_a_signal_and_starts_again_without_compiling(model, tmp_path):
    command = [sys.executable, "-m", "mxla", "serve", model[0], "--port", "0", "--slots", "1", "--chunk", "16"]
    environment = os.environ | {"MXLA_CACHE_DIR": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    for is_first in (True, False):
        options = {"stderr": subprocess.PIPE, "text": True, "env": environment}
        with subprocess.Popen([*command, "--cache-tokens", "64"], **options) as server:
            try:
                lines = []
                while "serving" not in "".join(lines[-1:]):
                    lines.append(server.stderr.readline())
                    assert lines[-1], lines
                address = re.search(r"http://127\.0\.0\.1:(\d+)", lines[-1])
                client = openai.OpenAI(base_url=f"{address[0]}/v1", api_key="none")
                assert client.completions.create(**GREEDY).choices[0].text == PAIRS.decode(greedy(model[1], IDS, 12))
                assert "holds only 64 tokens" in "".join(lines) and client.models.list().data[0].max_model_len == 64
                if is_first:
                    taken = mxla_command("serve", model[0], "--port", address[1])
                    assert taken.returncode == 2 and "Cannot listen" in taken.stderr
            finally:
                server.send_signal(signal.SIGINT)
            log = "".join(lines) + server.stderr.read()
            assert "Traceback" not in log and server.wait(60) in (0, 130) and ("jit(step)" in log) == is_first
