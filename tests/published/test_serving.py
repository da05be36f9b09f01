"""An application's calls, through the official client, against a small chat model."""

import json
from typing import Literal

import pydantic
import pytest

from mxla.inference.generator import Generator
from tests.inference.test_server import Running
from tests.published.fetch import INSTRUCT

pytestmark = pytest.mark.published
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "The weather in a city.", "parameters": PARAMETERS},
    }
]


class Person(pydantic.BaseModel):
    name: str
    age: int
    job: Literal["baker", "pilot"]


def test_a_tool_loop_and_a_parsed_reply():
    generator = Generator(INSTRUCT, (), "serve")
    running = Running(generator, generator.engine(400, slots=1, chunk=16))
    chat, greedy = running.client.chat.completions, {"model": "", "temperature": 0, "max_tokens": 40}
    try:
        messages = [{"role": "user", "content": "What is the weather in Paris?"}]
        message = (
            chat.create(**greedy, messages=messages, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
            .choices[0]
            .message
        )
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 degrees"}]
        reply = chat.create(**greedy, messages=messages, tools=TOOLS)
        assert "23" in reply.choices[0].message.content and reply.usage.prompt_tokens_details.cached_tokens >= 64

        messages = [{"role": "user", "content": "Describe this person in JSON: Ada is a pilot, and 36 years old."}]
        person = chat.parse(**greedy, messages=messages, response_format=Person).choices[0].message.parsed
        assert person == Person(name="Ada", age=36, job="pilot")
    finally:
        running.server.should_exit = True
        running.ended.result(60)
