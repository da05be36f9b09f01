"""The route `POST /v1/completions`. `openai.py` has the fields that it shares with chats."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.inference.chat.wanted import Wanted
from mxla.inference.requests import OutputDelta, Request, Token
from mxla.inference.server.bodies import ServedModel
from mxla.inference.server.openai import UNSUPPORTED, Json, OpenAiBody, TopLogprobs
from mxla.inference.text import text_segments

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default for `max_tokens`.


def _as_prompts(value: Any) -> Any:
    """Normalizes the field `prompt` to a list of prompts, each a string or a list of token ids."""
    is_batch = isinstance(value, list) and value and not isinstance(value[0], int)
    prompts = value if is_batch else [value]
    for prompt in prompts:
        is_token_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)  # Not bool.
        if not (isinstance(prompt, str) or is_token_ids):
            raise ValueError("give a text, a list of token ids, or a list of either")
    return prompts


class CompletionBody(OpenAiBody):
    """The body of `POST /v1/completions`."""

    id_prefix = "cmpl"
    reply_object = "text_completion"
    chunk_object = "text_completion"
    unsupported = UNSUPPORTED | {"suffix": [""], "add_special_tokens": [True]}

    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]
    echo: bool = False
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda value: None if value is False else value)] = None

    def num_sequences(self) -> int:
        """Returns how many sequences the body asks for: `n` for each prompt."""
        return len(self.prompt) * self.n

    def requests(self, served: ServedModel) -> list[Request]:
        """Tokenizes or checks each prompt, and returns the engine's requests, `n` in a row for each prompt."""
        grammar = Wanted(answer_schema=self.response_format.answer_schema).grammar(served.prompts.grammars)
        requests: list[Request] = []
        for prompt in self.prompt:
            ids = served.encode(prompt) if isinstance(prompt, str) else served.prompts.checked(prompt)
            requests += self._requests_for_prompt(
                served,
                ids,
                served.max_tokens(ids, self.max_tokens, _DEFAULT_COMPLETION_TOKENS),
                served.prompts.end_tokens,
                alternatives=self.logprobs or 0,
                scores_prompt=self.echo and self.logprobs is not None,
                grammar=grammar,
            )
        return requests

    def choice(self, served: ServedModel, index: int, request: Request, delta: OutputDelta, *, first: bool) -> Json:
        """Formats a delta as a completion's choice. With `echo`, the first one begins with the prompt."""
        tokenizer = served.prompts.tokenizer
        prompt = self.prompt[index // self.n]
        echoes = self.echo and first
        prompt_text = ""
        if isinstance(prompt, str):
            prompt_text = prompt
        elif echoes or self.logprobs is not None:
            prompt_text = tokenizer.decode(prompt, special=True)

        logprobs: dict[str, list[Any]] | None = None
        if self.logprobs is not None:
            tokens = delta.prompt + delta.tokens
            logprobs = {
                "tokens": [tokenizer.token_text(token.id) for token in tokens],
                "token_logprobs": [token.logprob for token in tokens],
                "top_logprobs": [_top_logprobs(tokenizer, token) for token in tokens],
                "text_offset": [len(prompt_text) + token.text_offset for token in delta.tokens],
            }
            if echoes:
                # Nothing predicts the prompt's first token, so `delta.prompt` lacks it and it has no log probability.
                logprobs["tokens"].insert(0, tokenizer.decode(request.prompt[:1], special=True))
                logprobs["token_logprobs"].insert(0, None)
                logprobs["top_logprobs"].insert(0, None)
                logprobs["text_offset"] = _prompt_offsets(served, prompt, request.prompt) + logprobs["text_offset"]

        text = prompt_text + delta.text if echoes else delta.text
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}


def _top_logprobs(tokenizer: Tokenizer, token: Token) -> dict[str, float]:
    """Maps the texts of a token's alternatives, and its own, to log probabilities. Equal texts keep the highest."""
    by_text: dict[str, float] = {}
    for token_id, logprob in [*token.alternatives, (token.id, token.logprob)]:
        by_text.setdefault(tokenizer.token_text(token_id), logprob)
    return by_text


def _prompt_offsets(served: ServedModel, prompt: str | list[int], ids: Sequence[int]) -> list[int]:
    """Returns where each of the tokens `ids` starts in the text of the prompt that the client sent."""
    # Tokens that were put before the text, such as BOS, take up none of its characters.
    num_prepended = served.prompts.num_prepended(prompt, ids) if isinstance(prompt, str) else 0
    segments = text_segments(served.prompts.tokenizer, ids, num_prepended)
    return list(itertools.accumulate((len(segment) for segment in segments[:-1]), initial=0))
