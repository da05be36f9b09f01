"""The lowered programs of many models and layouts, held by their hashes: a refactoring must leave them as they are.

No step is compiled. Python's names and source locations are taken out of the StableHLO before it is hashed. The order
of the operations counts, and so does that of the arguments, which follows the weights' keys and the state's fields.

    python -m tests.promises.test_programs                        rewrites programs.json
    python -m tests.promises.test_programs --dump DIR [CASE...]   writes the texts instead, to compare two commits
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import re
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

from mxla import Config
from tests.support import needs_cuda_wheels

HASHES = Path(__file__).with_name("programs.json")
REWRITE = "python -m tests.promises.test_programs"
LIBRARIES = ("jax", "jaxlib", "flax", "optax")  # Their code is traced into the programs.


@dataclasses.dataclass(frozen=True)
class Case:
    """One step of a preset at the sizes of `SHRUNK`, on as many devices as its layout needs."""

    preset: str
    settings: dict = dataclasses.field(default_factory=dict)
    parallel: dict = dataclasses.field(default_factory=dict)
    step: str = "train"  # Or "evaluate", "prefill" or "decode".
    hopper: bool = False  # Lowered for an H100 in place of a CPU.

    @property
    def config(self):
        return Config.load(self.preset, SHRUNK | self.settings | {"parallel": {"data": 1} | self.parallel})

    @property
    def devices(self):
        count = 1
        for axis in ("data", "fsdp", "tensor", "context", "pipeline"):
            count *= self.parallel.get(axis, 1)
        return count


SHRUNK = {
    "model.layers": 2,
    "model.width": 32,
    "model.heads": 4,
    "model.mlp_width": 48,
    "model.vocab_size": 259,
    "train.seq_len": 32,
    "train.batch_size": 8,
    "train.micro_batch_size": 2,
    "train.scan_layers": True,
}
GPT2 = {"model.max_positions": 32, "model.dropout": 0.1, "model.attention_dropout": 0.1}
HYBRID = {"model.layers": 3, "model.pattern": "M*-", "model.mamba.chunk": 8}
T5 = {"model.encoder.layers": 2, "model.encoder.seq_len": 48}
RETRO = {"model.max_positions": 32, "model.retro": {"chunk": 8, "layers": [1], "encoder_layers": 1}}
LLAVA = {"model.vision": {"layers": 1, "grid": 4, "image_token": 258}}
PACKED_GQA = {"model.kv_heads": 2, "data.isolate_documents": True}
DELAYED_FP8 = {"precision.compute": "fp8", "precision.fp8.recipe": "delayed"}
HOPPER_SIZES = {
    "model.width": 256,
    "model.heads": 2,
    "model.mlp_width": 256,
    "train.seq_len": 256,
    "train.batch_size": 4,
    "kernels.attention": "pallas",
    "kernels.norm": "pallas",
    "kernels.loss": "pallas",
}
HOPPER_MOE = HOPPER_SIZES | {"model.moe.width": 256, "kernels.moe": "pallas"}
HOPPER_FP8 = HOPPER_SIZES | {
    "precision.compute": "fp8",
    "precision.fp8.recipe": "blockwise",
    "kernels.attention": "xla",
}
HOPPER_HYBRID = HOPPER_SIZES | {
    "model.pattern": "M*",
    "model.mamba": {"head_size": 64, "groups": 1, "state": 128},
    "kernels.mamba": "pallas",
}

CASES = {
    "dense-unrolled": Case("tiny", {"train.scan_layers": False}),
    "dense-fsdp-selective-recompute": Case("tiny", {"train.recompute": "selective"}, {"data": 2, "fsdp": 2}),
    "dense-tensor-full-recompute": Case("tiny", {"train.recompute": "full"}, {"tensor": 2, "tensor_overlap": 2}),
    "dense-context-ring": Case("tiny", PACKED_GQA, {"context": 2, "context_exchange": "ring"}),
    "dense-context-all-gather": Case("tiny", PACKED_GQA, {"context": 2, "context_exchange": "all_gather"}),
    "dense-context-all-to-all": Case("tiny", PACKED_GQA, {"context": 2, "context_exchange": "all_to_all"}),
    "dense-pipeline-interleaved": Case("tiny", {"model.layers": 4}, {"pipeline": 2, "pipeline_chunks": 2}),
    "dense-pipeline-zero-bubble": Case("tiny", {}, {"pipeline": 2, "pipeline_schedule": "zero_bubble"}),
    "dense-lora": Case("tiny", {"lora.rank": 2}, {"tensor": 2}),
    "dense-delayed-fp8": Case("tiny", DELAYED_FP8, {"fsdp": 2}),
    "dense-float16": Case("tiny", {"precision.compute": "float16"}, {"data": 2}),
    "dense-muon-bfloat16": Case("tiny", {"optimizer.name": "muon", "precision.compute": "bfloat16"}, {"data": 2}),
    "gpt2-dropout-pipeline-1f1b": Case("gpt2-124m", GPT2, {"pipeline": 2, "tensor": 2}),
    "moe-expert": Case("tiny-moe", {}, {"data": 2, "expert": 2}),
    "hybrid-tensor-context": Case("tiny-hybrid", HYBRID, {"tensor": 2, "context": 2}),
    "deepseek-fsdp-expert": Case("tiny-deepseek", {}, {"fsdp": 2, "expert": 2, "dispatcher": "all_gather"}),
    "bert": Case("tiny-bert", {"model.max_positions": 32}),
    "t5-tensor": Case("tiny-t5", T5, {"tensor": 2}),
    "retro": Case("tiny-retro", RETRO),
    "llava": Case("tiny-llava", LLAVA),
    "evaluate-moe": Case("tiny-moe", {}, {"fsdp": 2}, "evaluate"),
    "evaluate-dense-pipeline": Case("tiny", {}, {"pipeline": 2}, "evaluate"),
    "prefill-hybrid-tensor": Case("tiny-hybrid", HYBRID, {"tensor": 2}, "prefill"),
    "decode-deepseek": Case("tiny-deepseek", step="decode"),
    "hopper-moe-expert": Case("tiny-moe", HOPPER_MOE, {"data": 2, "expert": 2}, hopper=True),
    "hopper-hybrid": Case("tiny-hybrid", HOPPER_HYBRID, hopper=True),
    "hopper-blockwise-fp8": Case("tiny", HOPPER_FP8, hopper=True),
    "hopper-decode": Case("tiny", HOPPER_SIZES, step="decode", hopper=True),
}


# The next three functions are the only ones that use mxla's internals.
def devices_for(case):
    from mxla.planning.aot_compile import described_gpus

    return described_gpus(case.devices) if case.hopper else jax.devices()[: case.devices]


def lower_training_step(case):
    """Lowers the train step or the evaluation step."""
    from mxla.training.kernels import untried_kernels
    from mxla.training.train_step import TrainStep

    program = TrainStep(case.config, devices_for(case))
    kernels = untried_kernels(program)
    if case.step == "evaluate":
        return program.lower_evaluate(kernels)
    return program.lower_train(kernels, program.microbatches)


def lower_engine_step(case):
    """Lowers the inference engine's step, for one chunk of a prompt or for one token of each of four sequences."""
    from mxla.formats import loading
    from mxla.inference.building import kernels_for, limits_for
    from mxla.inference.step import DecodeStep

    with mock.patch.object(loading, "find_devices", return_value=devices_for(case)):
        sharded_model = loading.scanned_model_for(case.config, {"parallel.": 1}, trains=False, scan=False)
    kernels = kernels_for(case.config, sharded_model, trial=False)
    program = DecodeStep(sharded_model, kernels, limits_for(case.config, kernels.target, length=256, slots=4, chunk=16))
    weights = sharded_model.abstract()
    if not case.hopper:  # On a CPU the engine transposes its weights, which takes real arrays.
        zeros = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), weights)
        weights = program.arrange_weights(zeros)
    rows, tokens = (1, 16) if case.step == "prefill" else (4, 1)
    with mock.patch.object(jax.stages.Lowered, "compile", lambda lowered, options: lowered):
        return program.compile(weights, rows, tokens).program


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def kernel_text(bytecode):
    """Prints a Mosaic GPU or Triton kernel without its source locations, and with numbers for its symbols' names."""
    from jax._src.lib.triton import dialect as triton
    from jax.experimental.mosaic.gpu import dialect as mosaic

    with mlir.make_ir_context() as context:
        mosaic.register_dialect(context)
        triton.register_dialect(context)
        context.allow_unregistered_dialects = True
        text = ir.Module.parse(bytecode).operation.get_asm(enable_debug_info=False)
    for number, name in enumerate(dict.fromkeys(re.findall(r'sym_name = "([^"]+)"', text))):
        text = re.sub(rf'(?<=["@]){re.escape(name)}(?![\w.])', f"symbol{number}", text)
    text = re.sub(r"^module @\S+", "module", text, flags=re.MULTILINE)
    return re.sub(r'mosaic_gpu\.dump_basename = "[^"]*"', "mosaic_gpu.dump_basename", text)


def unescaped(string):
    """Returns the bytes of an MLIR string literal."""

    def byte(escape):
        return b"\\" if escape[1] == b"\\" else bytes.fromhex(escape[1].decode())

    return re.sub(rb"\\(\\|[0-9A-F]{2})", byte, string.encode())


def normalized(lowered):
    """Returns a program's StableHLO in a form that no renaming or moving of Python code changes.

    Each private function and GPU kernel is named by the hash of its body, and printed once. The text therefore does
    not depend on which of them JAX's tracing caches happened to share.
    """
    parts = {}

    def named(kind, body):
        name = f"{kind}_{digest(body)}"
        parts[name] = body
        return name

    def name_kernel(found):
        return f"{found[1]} = " + named("kernel", kernel_text(unescaped(found[2])))

    text = lowered.as_text(debug_info=False)
    text = re.sub(r"^module @\S+", "module", text)
    text = re.sub(r'(jax\.result_info|jax\.arg_info|kernel_hash) = "[^"]*"', r"\1", text)
    text = re.sub(r'\b(module|ir) = "([^"]*)"', name_kernel, text)
    header, *functions = re.split(r"^  func\.func \w+ (@[^(]+)", text.rstrip().removesuffix("}"), flags=re.MULTILINE)
    bodies = dict(zip(functions[::2], functions[1::2], strict=True))

    @functools.cache
    def renamed(symbol):
        return "@" + named("function", resolved(bodies[symbol])) if symbol in bodies else symbol

    def resolved(body):
        return re.sub(r'@(?:"[^"]*"|[\w.$-]+)', lambda found: renamed(found[0]), body)

    main = resolved(bodies["@main"])
    return "".join([header, "main", main, *(f"{name} {body}" for name, body in sorted(parts.items()))])


def program_text(name):
    case = CASES[name]
    lower = lower_engine_step if case.step in ("prefill", "decode") else lower_training_step
    return normalized(lower(case))


def installed_versions():
    return {library: version(library) for library in LIBRARIES}


def with_marks(name):
    return pytest.param(name, marks=[pytest.mark.slow, needs_cuda_wheels] if CASES[name].hopper else [])


@pytest.mark.parametrize("name", [with_marks(name) for name in CASES])
def test_the_lowered_program_is_unchanged(name):
    stored = json.loads(HASHES.read_text())
    assert installed_versions() == stored["versions"], (
        f"The hashes hold for {stored['versions']} only. Install the versions of constraints.txt. "
        f"If those have changed, rewrite the hashes with `{REWRITE}`, in a commit that changes nothing under mxla/."
    )
    text = program_text(name)
    assert ".py" not in text, "The text names a source file, so its hash would differ from one checkout to the next."
    assert digest(text) == stored["hashes"].get(name), (
        f"The program of {name} has changed. If the change is meant to alter it, rewrite the hashes with `{REWRITE}`. "
        f"If not, run `{REWRITE} --dump DIR {name}` on both commits and compare the two texts."
    )


def test_the_hash_ignores_names_and_sees_arithmetic():
    def program(name, factor):
        def inner(x):
            return x * factor

        def outer(x):
            return {name: jax.jit(inner)(x)}

        inner.__name__ = f"{name}_inner"
        outer.__name__ = name
        return normalized(jax.jit(outer).lower(1.0))

    assert program("first", 2) == program("second", 2) != program("first", 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write the texts here, and leave the hashes alone")
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help="default: all")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)

    stored = json.loads(HASHES.read_text())
    if arguments.cases and not arguments.dump and stored["versions"] != installed_versions():
        parser.error(f"the other hashes hold for {stored['versions']}: name no case, so that all are rewritten")
    hashes = {name: stored["hashes"].get(name) for name in CASES}
    for name in arguments.cases or CASES:
        text = program_text(name)
        print(f"{name}: {'unchanged' if digest(text) == hashes[name] else 'CHANGED'}", flush=True)
        hashes[name] = digest(text)
        if arguments.dump:
            arguments.dump.mkdir(parents=True, exist_ok=True)
            (arguments.dump / f"{name}.mlir").write_text(text)
    if not arguments.dump:
        HASHES.write_text(json.dumps({"versions": installed_versions(), "hashes": hashes}, indent=2) + "\n")


if __name__ == "__main__":
    main()
