"""`PUT /api`, as Megatron-LM's text generation server has it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import FailFast, Field

from mxla.inference.defaults import Sampling
from mxla.inference.requests import OutputDelta, Request
from mxla.inference.server.bodies import Body, Served, seeds
from mxla.inference.text import spelt


class Megatron(Body):
    ignored = ("no_log",)  # No prompt is ever logged.
    idle: ClassVar[Mapping[str, Sequence[Any]]] = {
        "top_p_decay": [0],
        "top_p_bound": [0],
        "prevent_newline_after_colon": [False],
        "beam_width": [],
    }

    prompts: Annotated[list[str], FailFast(), Field(min_length=1)]
    tokens_to_generate: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None  # Here 0 keeps all tokens.
    random_seed: Annotated[int, Field(ge=-1)] = -1
    logprobs: bool = False
    add_end: bool = Field(False, alias="add_BOS")  # Megatron begins with the token that ends a document.
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False

    def sequences(self) -> int:
        return len(self.prompts)

    def requests(self, served: Served) -> list[Request]:
        prompts, requests = served.prompts, []
        stops = ["\n"] * self.stop_on_eol + ["\n\n"] * self.stop_on_double_eol
        sampling = served.sampling(Sampling(self.temperature, self.top_k, 1 if self.top_p == 0 else self.top_p))
        fields = {"end_tokens": prompts.end_tokens, "stops": stops, "scores_prompt": self.logprobs, **sampling}
        for number, text in enumerate(self.prompts):
            ids = [prompts.tokenizer.end] * (self.add_end and bool(text)) + served.ids(text, prompts.of_text)
            seed = seeds(None if self.random_seed < 0 else self.random_seed, number)
            requests.append(Request(ids, served.room(ids, self.tokens_to_generate, 64), seed=seed, **fields))
        return requests

    def reply(self, served: Served, requests: Sequence[Request], answers: Sequence[OutputDelta]) -> dict[str, Any]:
        """Each includes its prompt, and the token that ended it."""
        segments = []
        for text, request, answer in zip(self.prompts, requests, answers, strict=True):
            ids = [*request.prompt, *(token.id for token in answer.tokens)]
            segments.append(spelt(served.prompts.tokenizer, ids, served.prompts.unwritten(text, request.prompt)))
        logprobs = [[token.logprob for token in answer.prompt + answer.tokens] for answer in answers]
        return {
            "text": list(map("".join, segments)),
            "segments": segments,
            "logprobs": logprobs if self.logprobs else None,
        }
