"""Runs real Megatron Core on a CPU, with its local layers. It patches torch, so it needs a process of its own.

python -m tests.megatron.peer logits FOLDER...    reads tokens.npy in each, writes logits.npy, and saves it as `again`
python -m tests.megatron.peer train FOLDER PREFIX...    goes on from a checkpoint, and prints the losses
"""

import contextlib
import dataclasses
import functools
import json
import os
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

os.environ.update(TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")

import numpy as np
import torch
import torch.distributed.checkpoint as dcp


def without_cuda(store=None, rank=0, ranks=1, **parallel_sizes):
    def placed(make, *arguments, **options):
        return make(*arguments, **options | ({"device": "cpu"} if "cuda" in str(options.get("device")) else {}))

    vars(torch.jit).setdefault("script", lambda function: function)  # Megatron imports it; torch has dropped it.
    vars(np).setdefault("product", np.prod)  # Likewise, for release 0.12.
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.transformer import dot_product_attention, multi_latent_attention
    from megatron.core.transformer.moe import moe_utils

    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, functools.partial(placed, getattr(torch, name)))
    vars(torch.cuda).update(current_device=lambda: "cpu", is_current_stream_capturing=lambda: False)
    vars(torch.cuda).update(dict.fromkeys(("Stream", "stream", "current_stream", "synchronize"), mock.MagicMock()))
    torch.Tensor.cuda = lambda self, *_, **__: self
    rotary_pos_embedding.torch = types.SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    moe_utils.te_general_gemm, multi_latent_attention.TELinear = None, ()  # They are for Transformer Engine.
    attention = dot_product_attention.DotProductAttention
    build = attention.__init__  # Latent attention passes it two sizes that only Transformer Engine's takes.
    attention.__init__ = lambda *arguments, k_channels=0, v_channels=0, **options: build(*arguments, **options)
    torch.distributed.init_process_group(
        "gloo", store=store or torch.distributed.HashStore(), rank=rank, world_size=ranks
    )
    parallel_state.initialize_model_parallel(**parallel_sizes)


def activation(args):
    if not (args.quick_geglu or args.squared_relu):
        return torch.nn.functional.silu if args.swiglu else torch.nn.functional.gelu
    from megatron.core import activations

    return activations.quick_gelu if args.quick_geglu else activations.squared_relu


def config_of(args):
    """As Megatron-LM does it: an argument sets the config's field of its name."""
    from megatron.core import transformer

    kind = transformer.MLATransformerConfig if args.multi_latent_attention else transformer.TransformerConfig
    names = {field.name for field in dataclasses.fields(kind) if not field.name.endswith("_num_sms")}
    options = {name: x for name, x in vars(args).items() if name in names and x is not None} | {
        "num_query_groups": args.num_query_groups if args.group_query_attention else None,
        "gated_linear_unit": args.swiglu or args.quick_geglu,
        "activation_func": activation(args),
        "bias_activation_fusion": args.bias_gelu_fusion
        and args.add_bias_linear
        and not (args.swiglu or args.quick_geglu),
        "num_moe_experts": args.num_experts,
        "use_cpu_initialization": True,
    }
    return kind(**options)


def built(args):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    config = config_of(args)
    l2_norm = {"qk_l2_norm": True} if args.qk_l2_norm else {}
    layers = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, normalization=args.normalization, **l2_norm)
    vars(config).update({name: x for name, x in vars(args).items() if name.startswith("yarn_")})
    vars(config).update(
        {f"yarn_{name}": vars(args)[name] for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")}
    )
    return GPTModel(
        config,
        layers,
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
        rope_scaling=args.use_rope_scaling,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
        mtp_block_spec=args.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(config, layers, False),
    )


def sharded(model):
    from megatron.core import parallel_state

    return model.sharded_state_dict(metadata={"dp_cp_group": parallel_state.get_data_parallel_group(True)})


def loaded(folder, **changes):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    common = dist_checkpointing.load_common_state_dict(str(folder))
    vars(common["args"]).update(changes)
    model, stored = built(common["args"]), dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    wanted = sharded(model)
    for shard in nested_values(wanted):  # Transformer Engine's names for the norms.
        for local, other in (
            ("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."),
            ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
            ("q_layernorm.", "linear_q_up_proj.layer_norm_"),
            ("kv_layernorm.", "linear_kv_up_proj.layer_norm_"),
        ):
            if shard.key not in stored and shard.key.replace(local, other) in stored:
                shard.key = shard.key.replace(local, other)
    model.load_state_dict(dist_checkpointing.load({"model": wanted}, str(folder))["model"])
    return model, common


def logits(folder):
    from megatron.core import dist_checkpointing

    (model, common), tokens = loaded(folder / "release"), torch.from_numpy(np.load(folder / "tokens.npy"))
    (folder / "again").mkdir()
    dist_checkpointing.save({"model": sharded(model), "args": common["args"]}, str(folder / "again"))
    places, model.mtp_process, model.config.mtp_num_layers = torch.arange(tokens.shape[1]), False, None
    with torch.no_grad():
        found = model.eval()(tokens, places.expand_as(tokens), (places > places[:, None])[None, None])
    np.save(folder / "logits.npy", found)


def samples(args, prefixes, cache):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=(prefixes, [2, 1]),
        split="97,3,0",
        path_to_cache=cache,
        tokenizer=types.SimpleNamespace(vocab_size=args.vocab_size + 1, eod=args.vocab_size, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=True,
    )
    sizes = [args.train_iters * args.global_batch_size, 0, 0]
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()[0]


def adam(model, folder, common):
    """torch's, as Megatron takes it without Apex, with the saved state. The embeddings have a rate of their own."""
    args, shards, groups = common["args"], sharded(model), []
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {key: torch.empty(x.size) for key, x in stored.items() if key.startswith("optimizer.state.")}
    dcp.load(state, checkpoint_id=folder)
    for x in model.parameters():
        own = {"max_lr": 3e-3, "min_lr": 2e-4} if getattr(x, "is_embedding_or_output_parameter", False) else {}
        groups.append({"params": [x], "wd_mult": float(x.ndim > 1), **own})
    optimizer = torch.optim.AdamW(groups, betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_eps)
    for name, x in model.named_parameters():
        layer = int(name.split(".")[2]) if name.startswith("decoder.layers.") else ...
        moments = {
            kind: state[f"optimizer.state.{kind}.{shards[name].key}"][layer] for kind in ("exp_avg", "exp_avg_sq")
        }
        optimizer.state[x] = moments | {"step": common["optimizer"]["state"]["common_step"].clone()}
    return optimizer


def train(folder, *prefixes):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    model, common = loaded(folder)
    args, saved, optimizer, losses = common["args"], common["opt_param_scheduler"], adam(model, folder, common), []
    scheduler = OptimizerParamScheduler(optimizer, 0.0, **{k: x for k, x in saved.items() if k != "num_steps"})
    scheduler.step(saved["num_steps"])
    size = args.global_batch_size
    with tempfile.TemporaryDirectory() as cache:
        data = samples(args, list(map(str, prefixes)), cache)
        for first in range(args.consumed_train_samples, args.train_iters * size, size):
            batch = torch.utils.data.default_collate([data[first + n] for n in range(size)])
            each = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
            loss = (each * batch["loss_mask"]).sum() / batch["loss_mask"].sum()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip_grad)
            optimizer.step()
            scheduler.step(size)
            losses.append(loss.item())
    print(json.dumps(losses))


if __name__ == "__main__":
    without_cuda()
    paths = list(map(Path, sys.argv[2:]))
    train(*paths) if sys.argv[1] == "train" else list(map(logits, paths))
