"""Has Megatron Bridge write its run_config.yaml for some models, for record.py. Its GPU libraries are stand-ins.

python -m tests.megatron.bridge_peer RELEASE FOLDER

A file that is named after a checkpoint of tests/reference/data describes that one, and any other a published model.
Only the sections `model`, `optimizer` and `tokenizer` are kept.
"""

import dataclasses
import importlib
import importlib.machinery
import sys
import types
from pathlib import Path

import torch
import yaml

from tests.megatron import peer

CHECKPOINTS = Path(__file__).parents[1] / "reference/data/checkpoints"
ABSENT = "modelopt", "transformer_engine", "nvidia_resiliency_ext", "hydra", "wandb", "mlflow", "timm", "torchvision"
PUBLISHED = {
    "llama3.2-1b": "llama.llama_provider.Llama32ModelProvider1B",
    "qwen3-30b-a3b": "qwen.qwen_provider.Qwen3MoEModelProvider30B_A3B",
    "deepseek-v3": "deepseek.deepseek_provider.DeepSeekV3ModelProvider",
    "nemotron-h-8b": "nemotronh.nemotron_h_provider.NemotronHModelProvider8B",
    "gpt-oss-20b": "gpt_oss.gpt_oss_provider.GPTOSSProvider20B",
}


class StandIn(type):
    """A class that has every attribute, and whose instances are decorators that change nothing."""

    def __getattr__(cls, name):
        return stand_in(name)


def stand_in(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return StandIn(name, (), {"__init__": lambda *_, **__: None, "__call__": lambda _, function=None: function})


class AbsentLibraries:
    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith(ABSENT) else None

    def create_module(self, _):
        return None

    def exec_module(self, module):
        vars(module).update(__getattr__=stand_in, __version__="99.0.0")


def import_bridge():
    """Imports it without its packages' own files, which would import every model family."""
    peer.without_cuda()
    import megatron.core.models.gpt
    import megatron.core.optimizer

    sys.meta_path.append(AbsentLibraries())
    sys.modules["torch.utils.tensorboard.writer"] = types.SimpleNamespace(SummaryWriter=object)
    (root,) = [Path(folder, "bridge") for folder in megatron.__path__ if Path(folder, "bridge").exists()]
    for name, folder in (("", root), (".models", root / "models"), (".recipes", root / "recipes")):
        sys.modules[f"megatron.bridge{name}"] = package = types.ModuleType(f"megatron.bridge{name}")
        vars(package).update(__path__=[str(folder)], __getattr__=stand_in)
    importlib.import_module("megatron.bridge.models.conversion")


def bridges(name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"megatron.bridge.models.{module}"), attribute)


def describing(checkpoint, *, nested):
    from megatron.core import dist_checkpointing

    args = dist_checkpointing.load_common_state_dict(str(CHECKPOINTS / checkpoint / "CHECKPOINTS/iter_0000020"))["args"]
    args.pipeline_dtype = args.params_dtype
    config = peer.config_of(args)
    defaults = type(config)(num_layers=1, hidden_size=1, num_attention_heads=1)
    names = [field.name for field in dataclasses.fields(config) if not field.name.endswith("init_method")]
    layers = {name: getattr(config, name) for name in names if getattr(config, name) != getattr(defaults, name)}
    model = {name: getattr(args, name) for name in ("position_embedding_type", "rotary_base", "rotary_percent")}
    model |= {"seq_length": args.max_position_embeddings, "vocab_size": args.padded_vocab_size}
    model["share_embeddings_and_output_weights"] = not args.untie_embeddings_and_output_weights
    if nested:
        transformer = bridges("transformer_config.TransformerConfig")(**layers)
        return bridges("gpt.model_config.BridgeGPTModelConfig")(transformer=transformer, **model)
    return bridges("gpt_provider.GPTModelProvider")(**layers, **model)


def write(model, file):
    from megatron.bridge.training import config

    container = config.ConfigContainer(
        model=model,
        train=config.TrainingConfig(train_iters=40),
        optimizer=config.OptimizerConfig(),
        scheduler=config.SchedulerConfig(),
        dataset=None,
        logger=config.LoggerConfig(),
        tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=99),
        checkpoint=config.CheckpointConfig(),
    )
    container.to_yaml(str(file))
    sections = yaml.safe_load(file.read_text())
    kept = {name: sections[name] for name in ("model", "optimizer", "tokenizer")}
    file.write_text(yaml.safe_dump(kept, default_flow_style=True, width=120))


def main(release, folder):
    import_bridge()
    folder.mkdir(exist_ok=True)
    if release == "0.3.0":
        write(describing("llama_tp1", nested=False), folder / "llama_tp1.yaml")
        for name, provider in PUBLISHED.items():
            write(bridges(provider)(), folder / f"{name}.yaml")
        return
    from megatron.bridge.training.state import TrainState

    write(describing("gpt_pp2", nested=False), folder / "gpt_pp2.yaml")
    write(describing("moe_ep2", nested=True), folder / "moe_ep2.yaml")
    torch.save(TrainState(step=20, consumed_train_samples=40).state_dict(), folder / "train_state.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
