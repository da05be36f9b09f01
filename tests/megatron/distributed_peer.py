"""Trains with Megatron Core's own distributed optimizer, in processes on a CPU that meet through a file.

python -m tests.megatron.distributed_peer CHECKPOINT OUT JOB PREFIX...

JOB has fields of `Job`, as JSON. It starts from the checkpoint's weights, takes 4 steps, and saves them in OUT/FORM for
each form of the optimizer's state. It then takes 4 more, and writes their losses to OUT/losses.json. In float32 the
optimizer has several buckets.
"""

import dataclasses
import functools
import json
import sys
from pathlib import Path
from unittest import mock

import torch

from tests.megatron import peer

SAVED_AFTER, STEPS = 4, 8


@dataclasses.dataclass
class Job:
    tensor: int = 1
    data: int = 2
    pipeline: int = 1
    expert: int = 1
    dtype: str = "float32"
    marked: bool = False  # Each gradient is the weight's first value. A pipeline needs this: its schedules need a GPU.
    distributed: bool = True  # Muon's distributed optimizer needs bfloat16.
    forms: tuple = ("dp_reshardable", "fully_reshardable")
    optimizer: dict = dataclasses.field(default_factory=dict)  # Further fields of OptimizerConfig.

    @property
    def sizes(self):
        return {f"{axis}_model_parallel_size": getattr(self, axis) for axis in ("tensor", "pipeline", "expert")}

    @property
    def ranks(self):
        return self.tensor * self.data * self.pipeline


def as_if_on_a_gpu():
    """The optimizer tells tensors apart by the names of their CUDA types."""
    type_of = torch.Tensor.type

    def cuda_type(self, *arguments):
        return type_of(self, *arguments) if arguments else type_of(self).replace("torch.", "torch.cuda.")

    torch.Tensor.type = cuda_type
    from megatron.core.optimizer import distrib_optimizer

    distrib_optimizer.quantize_param_shard = lambda *_: None  # It is for FP8, and 0.12's needs Transformer Engine.


def save(folder, model, optimizer, scheduler, args, form):
    from megatron.core import dist_checkpointing, parallel_state

    metadata = {"distrib_optim_sharding_type": form, "dp_cp_group": parallel_state.get_data_parallel_group(True)}
    metadata["distrib_optim_fully_reshardable_mem_efficient"] = False
    options = {"metadata": metadata}
    if form == "fully_sharded_model_space":  # Release 0.12's, which was written for an older torch.
        from megatron.core.dist_checkpointing.strategies import filesystem_async as writer

        options = {"sharding_type": form}
        saving = torch.distributed.checkpoint.filesystem.SerializationFormat.TORCH_SAVE
        writer._write_item = functools.partial(writer._write_item, serialization_format=saving)
    state = {"model": peer.sharded(model)}
    state["optimizer"] = optimizer.sharded_state_dict(state, **options)
    state |= {"args": args, "iteration": SAVED_AFTER, "opt_param_scheduler": scheduler.state_dict()}
    step = folder / form / f"iter_{SAVED_AFTER:07d}"
    step.mkdir(parents=True, exist_ok=True)
    torch.distributed.barrier()
    dist_checkpointing.save(state, str(step))
    step.with_name("latest_checkpointed_iteration.txt").write_text(str(SAVED_AFTER))


def wrapped_for(model, job):
    from megatron.core import distributed
    from megatron.core.transformer.module import Float16Module

    config = model.config
    options = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=job.distributed,
        overlap_grad_reduce=not config.bf16,
        bucket_size=1500,
    )
    model = Float16Module(config, model) if config.bf16 else model
    if not (job.distributed and job.optimizer.get("optimizer") == "muon"):
        return distributed.DistributedDataParallel(config, options, model)
    from megatron.core.optimizer.layer_wise_optimizer import configure_ddp_for_layer_wise_optimizer

    layout_of = configure_ddp_for_layer_wise_optimizer([model], options, use_layer_wise_distributed_optimizer=True)
    layout = layout_of(list(model.parameters()), options.bucket_size, job.data, options)
    return distributed.DistributedDataParallel(config, options, model, full_param_layout=layout)


def backward(wrapped, batch):
    """Returns the loss over all ranks."""
    each = wrapped(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
    totals = torch.stack([(each * batch["loss_mask"]).sum(), batch["loss_mask"].sum()])
    (totals[0] / totals[1]).backward()
    totals = totals.detach()
    torch.distributed.all_reduce(totals)
    return float(totals[0] / totals[1])


def train(rank, checkpoint, out, job, prefixes):
    sys.modules["emerging_optimizers.legacy_soap"] = mock.MagicMock()  # Release 0.21 imports it from a later version.
    peer.without_cuda(torch.distributed.FileStore(str(out / "store"), job.ranks), rank, job.ranks, **job.sizes)
    as_if_on_a_gpu()
    from megatron.core import parallel_state
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    precision = {"bf16": job.dtype == "bfloat16", "params_dtype": getattr(torch, job.dtype)}
    model, common = peer.loaded(checkpoint, **job.sizes, **precision, pipeline_dtype=precision["params_dtype"])
    args, wrapped = common["args"], wrapped_for(model, job)
    vars(args).update(job.optimizer)
    rates = {"lr": args.lr, "min_lr": args.min_lr, "weight_decay": args.weight_decay, "clip_grad": args.clip_grad}
    options = OptimizerConfig(**rates, **precision, **job.optimizer, use_distributed_optimizer=job.distributed)
    optimizer = get_megatron_optimizer(options, [wrapped])
    size = args.global_batch_size
    warmup, total = size * args.lr_warmup_iters, size * args.train_iters
    decays = args.weight_decay, args.weight_decay, total, "constant"
    scheduler = OptimizerParamScheduler(
        optimizer, 0.0, args.lr, args.min_lr, warmup, total, args.lr_decay_style, *decays
    )

    samples = peer.samples(args, prefixes, str(out / "cache"))
    own = range(parallel_state.get_data_parallel_rank(), size, job.data)
    losses = []
    first_weights = [weight.detach().clone() for weight in model.parameters()]
    for step in range(STEPS):
        if step == SAVED_AFTER:
            args.consumed_train_samples = step * size
            for form in job.forms:
                save(out, model, optimizer, scheduler, args, form)
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        if job.marked:
            for weight, first in zip(model.parameters(), first_weights, strict=True):
                weight.main_grad.copy_(first)
        else:
            losses.append(backward(wrapped, torch.utils.data.default_collate([samples[step * size + n] for n in own])))
        wrapped.finish_grad_sync()
        optimizer.step()
        scheduler.step(size)
    if rank == 0:
        (out / "losses.json").write_text(json.dumps(losses[SAVED_AFTER:]))


if __name__ == "__main__":
    checkpoint, out, fields, *prefixes = sys.argv[1:]
    job = Job(**json.loads(fields))
    torch.multiprocessing.start_processes(
        train, (Path(checkpoint), Path(out), job, prefixes), job.ranks, start_method="fork"
    )
