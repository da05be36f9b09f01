"""The routes `POST /tokenize` and `POST /detokenize`, as vLLM has them."""

from typing import Annotated, Self

from pydantic import FailFast, Field, model_validator

from mxla.inference.server.bodies import Body, ServedModel
from mxla.inference.server.chats import ConversationFields
from mxla.inference.server.openai import Json


class TokenizeBody(ConversationFields):
    """Asks for the ids that a completion's `prompt` or a chat's `messages` would give the model."""

    ignored = ("model",)

    messages: Annotated[list[Json], FailFast(), Field(default_factory=list)]
    prompt: str | None = None
    add_special_tokens: bool | None = None  # The start tokens. A chat has those that its template prints.
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("give a prompt or messages")
        chat_fields = self.tools, self.chat_template_kwargs, self.reasoning_effort, self.continue_final_message
        if self.add_special_tokens if self.messages else any(chat_fields):
            raise ValueError("add_special_tokens is for a prompt, and the fields of a chat are for messages")
        return self

    def answer(self, served: ServedModel) -> Json:
        prompts = served.prompts
        if self.prompt is None:
            ids = self.chat_prompt(served).ids
        else:
            served.check_length(len(self.prompt))
            ids = prompts.encoded(self.prompt, adds_start=self.add_special_tokens is not False)
        texts = list(map(prompts.tokenizer.token_text, ids)) if self.return_token_strs else None
        return {"count": len(ids), "max_model_len": served.context, "tokens": ids, "token_strs": texts}


class DetokenizeBody(Body):
    """Asks for the text of token ids, special ones included."""

    ignored = ("model",)

    tokens: Annotated[list[int], FailFast()]

    def answer(self, served: ServedModel) -> Json:
        ids = served.prompts.in_vocabulary(self.tokens, "The list")
        return {"prompt": served.prompts.tokenizer.decode(ids, special=True)}
