"""A request in progress: its tokens so far, its place in its grammar, and the text that it has released."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.inference.adjustments import Adjustments, mask_of
from mxla.inference.pages import page_key
from mxla.inference.requests import Finish, OutputDelta, Request, Token
from mxla.inference.sampling import SamplingParams
from mxla.inference.scheduler import Sequence
from mxla.inference.text import IncrementalDetokenizer, StopStringMatcher, special_token_in_stops

if TYPE_CHECKING:
    from mxla.inference.grammar import Matcher

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclasses.dataclass(eq=False, kw_only=True)
class RunningRequest(Sequence):
    """A request in progress: the scheduler's `Sequence`, with the state that turns its new tokens into text."""

    request: Request
    tokenizer: Tokenizer
    key: np.ndarray  # Its JAX random key, as two uint32 values.
    detokenizer: IncrementalDetokenizer | None
    stop_matcher: StopStringMatcher
    matcher: "Matcher | None"
    mask: np.ndarray | None = None  # The tokens that may come next, if some may not. `next_mask` computes it.
    drafts: tuple[int, ...] = ()  # The MTP layer's guess of what follows its last token.
    forked_from: Sequence | None = None
    prompt_logprobs: list[Token] = dataclasses.field(default_factory=list)  # The prompt's tokens scored so far.
    # If the step reports them: a first position, and the experts [token, layer, top k] chosen from there on.
    routes: list[tuple[int, np.ndarray]] = dataclasses.field(default_factory=list)
    text_length: int = 0  # Characters generated so far.
    finished: bool = False

    @classmethod
    def of(cls, request: Request, tokenizer: Tokenizer) -> "RunningRequest":
        """Creates the state of a request that has not started."""
        return cls(
            tokens=list(request.prompt),
            # `end` is the most positions that are fed to the model. The last new token is not fed back.
            end=len(request.prompt) + max(request.max_tokens - 1, 0),
            salt=page_key(request.cache_salt.encode(errors="surrogatepass"), []),
            may_skip=not request.scores_prompt,
            request=request,
            tokenizer=tokenizer,
            key=np.random.SeedSequence(request.seed).generate_state(2),
            detokenizer=IncrementalDetokenizer(tokenizer, request.prompt) if request.detokenize else None,
            stop_matcher=StopStringMatcher(request.stops),
            matcher=request.grammar.start() if request.grammar else None,
        )

    @functools.cached_property
    def sampling_params(self) -> SamplingParams:
        """The request's sampling parameters as scalars, clamped to what the device's types hold."""
        request = self.request
        return SamplingParams(
            temperature_B=np.float32(min(request.temperature, _FLOAT32_MAX)),
            top_k_B=np.int32(min(request.top_k, 2**30)),
            top_p_B=np.float32(request.top_p),
            key_B2=self.key,
            min_p_B=np.float32(request.min_p),
        )

    @functools.cached_property
    def adjustments(self) -> Adjustments:
        return Adjustments.of(self.request)

    @functools.cached_property
    def parameters(self) -> tuple[Any, ...]:
        """Its values for a batch's columns of both kinds."""
        return *self.sampling_params, *self.adjustments

    def next_mask(self, vocabulary: int) -> np.ndarray:
        """Returns the tokens that may come next, under a grammar or before `min_tokens`. It may run in any thread.

        A grammar that can go no further ends before `min_tokens`. It raises `InputError` if its grammar has failed.
        """
        request = self.request
        ends = mask_of(request.end_tokens, vocabulary)
        if self.matcher is None:
            return ~ends
        new_tokens = self.tokens[len(request.prompt) :]
        allowed, is_complete = self.matcher.allowed_after(new_tokens)
        may_end = is_complete and (len(new_tokens) >= request.min_tokens or not allowed.any())
        if may_end:
            return allowed | ends
        return allowed & ~ends if (allowed & ~ends).any() else allowed

    def append_token(
        self, token: int, logprob: float, alternatives: list[tuple[int, float]], sampled_logprob: float = 0.0
    ) -> OutputDelta:
        """Adds a sampled token, and returns the output that it releases. The arguments are as in `Token`.

        A request with `max_tokens=0` only scores its prompt. The token that is sampled for it is not output.
        """
        request = self.request
        self.tokens.append(token)
        num_generated = len(self.tokens) - len(request.prompt)
        is_output = request.max_tokens > 0
        is_end_token = is_output and token in request.end_tokens
        is_last = is_end_token or num_generated >= request.max_tokens
        new_tokens = [Token(token, logprob, alternatives, self.text_length, sampled_logprob)] if is_output else []

        text = ""
        if self.detokenizer:
            if is_output and not is_end_token:
                text = self.detokenizer.add(token) + self._special_token_text(token)
            if is_last:
                text += self.detokenizer.flush()
            self.text_length += len(text)
            text = self.stop_matcher.add(text, last=is_last, may_stop=num_generated > request.min_tokens)

        finish: Finish | None = None
        if is_end_token or self.stop_matcher.stopped:
            finish = "stop"
        elif is_last:
            finish = "length"
        if num_generated > 1:
            return OutputDelta(text, new_tokens, [], finish)
        return OutputDelta(text, new_tokens, self.prompt_logprobs, finish, self.num_skipped)

    def _special_token_text(self, token: int) -> str:
        """Returns a special token's name if the request keeps it in the text or a stop string contains it, else ""."""
        if token in self.request.visible_special_tokens and (name := self.tokenizer.decode([token], special=True)):
            return name
        return special_token_in_stops(self.tokenizer, token, self.request.stops)
