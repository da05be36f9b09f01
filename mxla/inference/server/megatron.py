"""The route `PUT /api`, which is compatible with Megatron-LM's text generation server.

`app.py` parses the JSON into a `MegatronBody`, runs its `requests` (one for each prompt) on the inference engine, and
sends its `reply`. `served` is the model on offer: its tokenizer, context length and default sampling parameters.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import FailFast, Field

from mxla.inference.requests import OutputDelta, Request, Sampling
from mxla.inference.server.bodies import GenerationBody, ServedModel, sequence_seed
from mxla.inference.text import text_segments

_DEFAULT_MAX_TOKENS = 64


class MegatronBody(GenerationBody):
    """The body of `PUT /api`, with Megatron-LM's field names."""

    ignored = ("no_log",)  # It is accepted with any value, since no prompt is ever logged.
    # Fields that are not implemented, each with the values that are accepted because they ask for nothing.
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {
        "top_p_decay": [0],
        "top_p_bound": [0],
        "prevent_newline_after_colon": [False],
        "beam_width": [],
    }

    prompts: Annotated[list[str], FailFast(), Field(min_length=1)]
    tokens_to_generate: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None  # In Megatron, 0 keeps all tokens.
    random_seed: Annotated[int, Field(ge=-1)] = -1  # -1 picks a random seed.
    logprobs: bool = False
    add_end: bool = Field(False, alias="add_BOS")  # Megatron's BOS is the token that ends a document.
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False

    def num_sequences(self) -> int:
        """Returns how many sequences the body asks for: one for each prompt."""
        return len(self.prompts)

    def requests(self, served: ServedModel) -> list[Request]:
        """Tokenizes the prompts, and returns an engine request for each."""
        stops = []
        if self.stop_on_eol:
            stops.append("\n")
        if self.stop_on_double_eol:
            stops.append("\n\n")
        top_p = 1 if self.top_p == 0 else self.top_p
        sampling = Sampling(self.temperature, self.top_k, top_p).over(served.prompts.sampling, temperature=1.0)
        seed = None if self.random_seed < 0 else self.random_seed

        requests = []
        for index, text in enumerate(self.prompts):
            ids = served.encode(text)
            if self.add_end and text:  # An empty prompt has been given a first token already.
                ids = [served.prompts.tokenizer.end, *ids]
            request = Request(
                ids,
                served.max_tokens(ids, self.tokens_to_generate, _DEFAULT_MAX_TOKENS),
                seed=sequence_seed(seed, index),
                end_tokens=served.prompts.end_tokens,
                stops=stops,
                scores_prompt=self.logprobs,
                **sampling,
            )
            requests.append(request)
        return requests

    def reply(self, served: ServedModel, requests: Sequence[Request], outputs: Sequence[OutputDelta]) -> dict[str, Any]:
        """Returns Megatron's reply, given each request's whole output.

        Each text includes its prompt and the token that ended it. `segments` has the same text token by token, with ""
        for any token that was put before the prompt. `logprobs`, if asked for, has a value for each of those tokens but
        the first, which nothing predicts.
        """
        segments = []
        for text, request, output in zip(self.prompts, requests, outputs, strict=True):
            ids = [*request.prompt, *(token.id for token in output.tokens)]
            num_prepended = served.prompts.num_prepended(text, request.prompt)
            segments.append(text_segments(served.prompts.tokenizer, ids, num_prepended))
        logprobs = None
        if self.logprobs:
            logprobs = [[token.logprob for token in output.prompt + output.tokens] for output in outputs]
        return {"text": ["".join(parts) for parts in segments], "segments": segments, "logprobs": logprobs}
