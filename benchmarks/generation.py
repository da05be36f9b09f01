"""Generation: requests against transformers on a CPU, decoding against a GPU's memory, and the host's part."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.measure import Row, alone, median_seconds, require_near
from mxla import Config
from mxla.cluster.gpus import GPUS, find_gpu
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.formats.loading import scanned_model_for
from mxla.inference import transfer
from mxla.inference.building import build_decode_step, kernels_for, limits_for
from mxla.inference.engine import Engine
from mxla.inference.generator import Generator
from mxla.inference.requests import Request
from mxla.inference.step import CompiledStep
from mxla.models.model import Model
from mxla.planning.shapes import Shapes

_GPT2 = "openai-community/gpt2"


def against_transformers() -> Iterator[Row]:
    """Prompts and answers of 8 to 128 tokens. The peer gets the better of two batch sizes."""
    import torch
    import transformers

    generator = np.random.default_rng(0)
    writer = Generator(_GPT2, {"precision.compute": "float32"}, "generate")
    text = writer.prompts.of_text(np.random.Generator.__doc__ * 4)
    sizes = generator.integers([0, 8, 8], [len(text) - 128, 129, 129], (32, 3)).tolist()
    requests = [Request(text[start : start + size], count) for start, size, count in sizes]
    engine = writer.engine(256)
    peer = transformers.AutoModelForCausalLM.from_pretrained(_GPT2, dtype="float32").eval()
    peer.generation_config.update(eos_token_id=None, pad_token_id=0)
    found: dict[int, list[list[int]]] = {}

    def ours() -> None:
        found[0] = [[token.id for token in answer.tokens] for answer in engine.complete(requests)]

    def theirs(size: int) -> None:
        found[size] = []
        for batch in (requests[start : start + size] for start in range(0, len(requests), size)):
            longest = max(len(x.prompt) for x in batch)
            ids = torch.tensor([[-1] * (longest - len(x.prompt)) + list(x.prompt) for x in batch])
            most = max(x.max_tokens for x in batch)
            new = peer.generate(ids.clamp(0), attention_mask=(ids >= 0).long(), max_new_tokens=most, do_sample=False)
            found[size] += [row[longest:][: x.max_tokens] for row, x in zip(new.tolist(), batch, strict=True)]

    seconds, *others = median_seconds(ours, lambda: theirs(32), lambda: theirs(16), calls=1, rounds=3)
    if found[0] != found[32]:
        raise AssertionError("the greedy tokens differ from the peer's")
    tokens = sum(x.max_tokens for x in requests)
    details = {f"batches of {size}": tokens / x for size, x in zip((32, 16), others, strict=True)}
    yield Row(
        "GPT-2, 32 requests", "tokens/s", tokens / seconds, "transformers", tokens / min(others), 2, details=details
    )


def against_memory(
    preset: str = "llama3.2-1b", length: int = 1024, steps: int = 128, slots: int = 64, **settings: Any
) -> Iterator[Row]:
    """Through the whole engine, with random weights, after prompts of `length` tokens."""
    config = Config.load(preset, settings)
    device = jax.devices()[0]
    sharded_model = scanned_model_for(config, {}, trains=False, scan=False)
    kernels = kernels_for(config, sharded_model)
    weights = sharded_model.initialize(0)
    limits = limits_for(config, kernels.target, length + 2 * steps + 256, slots=slots, chunk=length)
    engine = Engine(build_decode_step(sharded_model, kernels, limits, None), dict(weights), Tokenizer(), ahead=True)
    prompts = np.random.default_rng(0).integers(config.model.vocabulary, size=(slots, length)).tolist()

    (answer,) = engine.complete([Request(prompts[0], 16)])
    ids = [token.id for token in answer.tokens]
    logits = Model(config, sharded_model, weights)([prompts[0] + ids])[0, length - 1 : -1]
    wanted = np.asarray(jax.nn.log_softmax(logits))[range(16), ids]
    require_near("the log probabilities", [token.logprob for token in answer.tokens], wanted)

    model = config.model
    bandwidth = (find_gpu(device.device_kind) or find_gpu("H100")).memory_gbps * 1e9
    a_token = model.layers * model.num_kv_heads * (model.key_dim + model.value_dim) * sharded_model.dtype.itemsize
    for batch in (1, slots):
        jobs = [engine.add(Request(prompt, 2 * steps + 256)) for prompt in prompts[:batch]]
        while len(jobs[-1].tokens) < length + 8:  # Until all decode, in a shape that is compiled.
            engine.step()
        cached = sum(len(job.tokens) + steps / 2 for job in jobs)
        with alone(60):
            engine.step()  # So that one step is in flight at the start, as at the end.
            start = time.perf_counter()
            for _ in range(steps):
                engine.step()
            seconds = (time.perf_counter() - start) / steps
        for job in jobs:
            engine.cancel(job)
        least = (sum(x.nbytes for x in weights.values()) + cached * a_token) / bandwidth
        details = {"ms a step": seconds * 1e3, "attention": kernels.attention}
        name = f"{preset}, batch {batch}"
        yield Row(
            name, "tokens/s", batch / seconds, "reading weights and cache once", batch / least, 0.6, details=details
        )


def _without_device(step: CompiledStep, vocabulary: int) -> CompiledStep:
    """Returns a step that computes nothing, and gives random tokens at once."""
    ones = jax.tree.map(lambda like: np.ones(like.shape, like.dtype), step.output_like)
    tokens = np.random.default_rng(0).integers(vocabulary, size=(16, len(ones.sampled.token_B)), dtype=np.int32)
    outputs = itertools.cycle(
        jax.device_put(transfer.joined(ones._replace(sampled=ones.sampled._replace(token_B=token_B))))
        for token_B in tokens
    )
    return step._replace(program=lambda weights, state, *inputs: (next(outputs), state))


def host_time(slots: int = 256, length: int = 256) -> Iterator[Row]:
    """The engine's own Python for each new token, with GPT-2's tokenizer. A GPU waits if its step takes less.

    The requests are those of `grpo_phases`: groups of 8, with `length` tokens of prompt and as many new ones.
    """
    sizes = {"layers": 1, "width": 32, "heads": 1, "kv_heads": 1, "vocab_size": 50257}
    config = Config.load("tiny", {"model": sizes, "data.tokenizer": _GPT2})
    sharded_model = scanned_model_for(config, {}, trains=False, scan=False)
    kernels = kernels_for(config, sharded_model)
    step = build_decode_step(sharded_model, kernels, limits_for(config, kernels.target, 2 * length, slots), None)
    engine = Engine(step, sharded_model.initialize(0), load_tokenizer(config.data), ahead=True)
    runner = engine.runner
    for shape in runner.shapes:
        runner.compiled[shape] = _without_device(step.compile(runner.weights, *shape), config.model.vocabulary)
    generator = np.random.default_rng(0)

    def complete(**options: Any) -> None:
        prompts = generator.integers(config.model.vocabulary, size=(slots // 8, length)).tolist()
        for index in range(slots):
            engine.add(Request(prompts[index // 8], length, temperature=1, seed=index, **options))
        while engine.busy:
            engine.step()

    llama = Config.load("llama3.2-1b").model
    cache_bytes = 1.5 * length * llama.layers * llama.num_kv_heads * (llama.key_dim + llama.value_dim) * 2
    least = (2 * Shapes(llama, length).parameters / slots + cache_bytes) / (GPUS["H100"].memory_gbps * 1e9)
    times = median_seconds(complete, lambda: complete(detokenize=False), calls=1)
    for name, seconds in zip(("With text", "Ids alone, as for GRPO"), times, strict=True):
        peer = "an H100 reading Llama-3.2-1B's weights and cache"
        yield Row(name, "us a token", seconds / slots / length * 1e6, peer, least * 1e6)
