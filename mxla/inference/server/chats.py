"""The route `POST /v1/chat/completions`, with tools and reasoning. `openai.py` has the fields that it shares."""

import secrets
import string
from typing import Annotated, Any, Literal, Self

from pydantic import FailFast, Field, PrivateAttr, field_validator, model_validator

from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.inference.chat.calls import Call, arguments_json
from mxla.inference.chat.prompt import ChatPrompt
from mxla.inference.chat.replies import Splitter, TemplateSplitter
from mxla.inference.chat.wanted import Wanted
from mxla.inference.prompts import Ending
from mxla.inference.requests import OutputDelta, Request, Token
from mxla.inference.server.bodies import Body, ServedModel, StrictModel
from mxla.inference.server.openai import UNSUPPORTED, Json, OpenAiBody, TokenCount, TopLogprobs
from mxla.inference.server.refusals import RefusalError, check_chat_size, check_conversation

_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class _Function(StrictModel):
    name: _Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @field_validator("parameters")
    @classmethod
    def _is_of_an_object(cls, schema: Json | None) -> Json | None:
        if schema and (schema.get("type", "object") != "object" or not isinstance(schema.get("properties", {}), dict)):
            raise ValueError('give the schema of an object, such as {"type": "object", "properties": {}}')
        return schema


class _Tool(StrictModel):
    type: Literal["function"] = "function"
    function: _Function


class _NamedFunction(StrictModel):
    name: _Name


class _NamedTool(StrictModel):
    type: Literal["function"] = "function"
    function: _NamedFunction


class ConversationFields(Body):
    """The fields that make a chat's prompt."""

    messages: Annotated[list[Json], FailFast(), Field(min_length=1)]
    tools: Annotated[list[_Tool], FailFast(), Field(default_factory=list)]
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None  # A variable of the template.
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat_prompt(self, served: ServedModel) -> ChatPrompt:
        """Checks the conversation's size, and applies the chat template."""
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt exclude each other: set one."
            raise RefusalError(400, message, param="continue_final_message")
        ending: Ending = "message" if self.add_generation_prompt is False else "reply"
        variables = self._reasoning_variables(served) | (self.chat_template_kwargs or {})
        if self.tools and variables.get("tools"):
            raise RefusalError(400, "chat_template_kwargs has tools too: keep one list.", param="tools")
        served.check_messages(len(self.messages))
        check_chat_size(self.messages, variables)
        tools = [{"type": "function", "function": _as_shown(tool.function)} for tool in self.tools]
        return served.prompts.of_chat(
            self.messages,
            variables,
            tools=tools,
            ending="unfinished" if self.continue_final_message else ending,
            check_length=served.check_length,
            check_conversation=check_conversation,
        )

    def _reasoning_variables(self, served: ServedModel) -> Json:
        """Returns `reasoning_effort`. For a template that has no efforts, "none" turns off any thinking."""
        template = served.prompts.tokenizer.description.get("chat_template") or ""
        if self.reasoning_effort != "none" or "reasoning_effort" in template:
            return {"reasoning_effort": self.reasoning_effort}
        return {"enable_thinking": False} if "enable_thinking" in template else {}


def _as_shown(function: _Function) -> Json:
    """Returns a function as the model sees it. Templates expect a description and parameters."""
    parameters = function.parameters or {"type": "object", "properties": {}}
    return {"name": function.name, "description": function.description or "", "parameters": parameters}


class ChatBody(OpenAiBody, ConversationFields):
    """The body of `POST /v1/chat/completions`."""

    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    unsupported = UNSUPPORTED | {
        **dict.fromkeys(("store", "echo", "add_special_tokens"), (False,)),
        **dict.fromkeys(("functions", "documents"), ([],)),
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "verbosity": ["medium"],
        "include_reasoning": [True],
    }

    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    _splitters: list[Splitter | TemplateSplitter] = PrivateAttr()  # One for each choice. `requests` makes them.

    @model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        has_both_limits = self.max_tokens is not None and self.max_completion_tokens is not None
        if has_both_limits and self.max_tokens != self.max_completion_tokens:
            raise ValueError("max_tokens and max_completion_tokens differ: give one")
        names = {tool.function.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise ValueError("two tools have the same name")
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice is `required`, but there are no tools")
        if isinstance(self.tool_choice, _NamedTool) and self.tool_choice.function.name not in names:
            raise ValueError(f"tool_choice names {self.tool_choice.function.name}, which is not among the tools")
        return self

    def num_sequences(self) -> int:
        """Returns how many sequences the body asks for: `n` replies to its one conversation."""
        return self.n

    def requests(self, served: ServedModel) -> list[Request]:
        """Applies the chat template, compiles any grammar, and returns `n` engine requests."""
        prompt, wanted = self.chat_prompt(served), self._wanted()
        requested = self.max_completion_tokens if self.max_tokens is None else self.max_tokens
        self._splitters = [prompt.splitter(wanted) for _ in range(self.n)]
        return self._requests_for_prompt(
            served,
            prompt.ids,
            served.max_tokens(prompt.ids, requested, default=served.context),
            prompt.end_tokens,
            alternatives=self.top_logprobs,
            grammar=prompt.grammar(wanted, served.prompts.grammars),
            visible_special_tokens=prompt.visible_tokens(wanted, served.prompts.tokenizer),
        )

    def _wanted(self) -> Wanted:
        choice = self.tool_choice
        functions = [tool.function for tool in self.tools if choice != "none"]
        if isinstance(choice, _NamedTool):
            functions = [function for function in functions if function.name == choice.function.name]
        return Wanted(
            tools={function.name: _as_shown(function)["parameters"] for function in functions},
            strict=frozenset(function.name for function in functions if function.strict),
            must_call=choice not in ("auto", "none"),
            many_calls=self.parallel_tool_calls and not isinstance(choice, _NamedTool),
            answer_schema=self.response_format.answer_schema,
        )

    def choice(self, served: ServedModel, index: int, request: Request, delta: OutputDelta, *, first: bool) -> Json:
        """Formats a delta as a chat's choice. Only the first one names the role, and only the last has calls."""
        parts = self._splitters[index].add(delta.text, delta.finish)
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = None if parts.calls and not (parts.content or self.stream) else parts.content
        if parts.reasoning:  # Clients know one name or the other.
            message |= {"reasoning_content": parts.reasoning, "reasoning": parts.reasoning}
        if parts.calls:
            message["tool_calls"] = [self._call_entry(*entry) for entry in enumerate(parts.calls)]
        tokenizer = served.prompts.tokenizer
        return {
            "index": index,
            "delta" if self.stream else "message": message,
            "logprobs": {"content": [_with_alternatives(tokenizer, x) for x in delta.tokens]}
            if self.logprobs
            else None,
            "finish_reason": "tool_calls" if parts.calls and delta.finish == "stop" else delta.finish,
        }

    def _call_entry(self, index: int, call: Call) -> Json:
        return ({"index": index} if self.stream else {}) | {
            # Mistral's templates take no other ids than those of nine letters and digits.
            "id": "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9)),
            "type": "function",
            "function": {"name": call.name, "arguments": arguments_json(call.arguments)},
        }


def _with_alternatives(tokenizer: Tokenizer, token: Token) -> dict[str, Any]:
    def entry(index: int, logprob: float) -> Json:
        return {"token": tokenizer.token_text(index), "logprob": logprob, "bytes": list(tokenizer.token_bytes(index))}

    return entry(token.id, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.alternatives]}
