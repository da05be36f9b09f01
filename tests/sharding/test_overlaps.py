"""Each overlap is on by default where the layout gains by it, on GPUs alone."""

import jax.numpy as jnp
import numpy as np
import pytest

from mxla import Config, InputError
from mxla.cluster.gpus import GPUS
from mxla.kernels.fp8.packing import pack_rows, unpack_rows
from mxla.kernels.fp8.recipe import GRADIENT, INPUT, Recipe
from mxla.kernels.target import Target
from mxla.planning.search import estimate_own_layout
from mxla.runtime.xla_options import compiler_options
from mxla.sharding.layout import make_layout
from mxla.sharding.sizes import micro_batch_size
from mxla.training.optional_paths import PATHS

H100 = Target.planned(GPUS["H100"])
COMBINED = {"nccl_sms": 16, "pipeline_combined": True, "pipeline_data_overlap": True}


def paths(preset, gpus, target=H100, **parallel):
    config = Config.load(preset, {"parallel": parallel})
    layout = make_layout(config, gpus, target)
    return {path.setting: value for path in PATHS if (value := path.value_in(config, layout))}


@pytest.mark.parametrize(
    ("preset", "gpus", "parallel", "wanted"),
    [
        ("llama3-8b", 1, {}, {}),
        ("llama3-8b", 8, {}, {}),
        ("llama3-8b", 8, {"fsdp": 8}, {"nccl_sms": 16}),
        ("llama3-8b", 8, {"tensor": 8}, {"tensor_overlap": 4}),
        ("llama3-8b", 8, {"tensor": 8, "sequence": False}, {}),
        ("llama3-8b", 8, {"tensor": 8, "tensor_overlap": 1}, {}),
        ("tiny", 8, {"tensor": 2}, {}),
        ("llama3-8b", 8, {"context": 8}, {"nccl_sms": 16, "context_exchange": "ring"}),
        ("llama3-8b", 4, {"pipeline": 4}, {}),
        ("llama3-8b", 8, {"pipeline": 4}, {"pipeline_data_overlap": True}),
        ("llama3-8b", 8, {"pipeline": 4, "pipeline_schedule": "zero_bubble"}, {}),
        ("llama3-70b", 64, {"pipeline": 4, "tensor": 8}, COMBINED),
        ("qwen3-30b-a3b", 8, {"expert": 8}, {"nccl_sms": 16, "dispatcher": "all_to_all", "expert_overlap": 2}),
        ("mixtral-8x7b", 32, {"pipeline": 4, "expert": 8}, COMBINED | {"dispatcher": "all_to_all"}),
        ("deepseek-v3", 1024, {"pipeline": 16, "expert": 64}, COMBINED | {"dispatcher": "once_per_node"}),
    ],
    ids=str,
)
def test_the_layout_chooses_the_overlaps(preset, gpus, parallel, wanted):
    assert paths(preset, gpus, **parallel) == wanted
    assert paths(preset, gpus, Target(), **parallel).keys() <= {"dispatcher", "context_exchange"}
    on_a_b200 = paths(preset, gpus, Target.planned(GPUS["B200"]), **parallel)
    assert on_a_b200 == {name: value for name, value in wanted.items() if name != "nccl_sms"}


@pytest.mark.parametrize(("encoder_length", "pieces"), [(512, 4), (516, 2), (514, 1)])
def test_the_default_pieces_divide_an_encoders_length_too(encoder_length, pieces):
    sizes = {"model.encoder.seq_len": encoder_length, "train": {"seq_len": 2048, "micro_batch_size": 32}}
    config = Config.load("t5-base", sizes | {"parallel.tensor": 2})
    layout = make_layout(config, 2, H100)
    assert layout.tensor_overlap == pieces and micro_batch_size(config, layout) == 32


@pytest.mark.parametrize(
    ("preset", "gpus", "parallel", "nodes", "dispatcher"),
    [
        ("deepseek-v3", 64, {"expert": 64}, 4, "once_per_node"),  # Its router keeps a token to 4 of 8 groups.
        ("deepseek-v3", 128, {"expert": 128}, 8, "all_to_all"),
        ("qwen3-30b-a3b", 16, {"expert": 16}, 2, "once_per_node"),
        ("qwen3-30b-a3b", 64, {"expert": 64}, 8, "all_to_all"),
        ("mixtral-8x7b", 16, {"expert": 8, "expert_tensor": 2}, 2, "once_per_node"),
    ],
)
def test_tokens_take_two_hops_where_that_saves_copies_between_nodes(preset, gpus, parallel, nodes, dispatcher):
    layout = make_layout(Config.load(preset, {"parallel": parallel}), gpus, H100)
    assert (layout.hosts_per_token, layout.dispatcher) == (nodes, dispatcher)


@pytest.mark.parametrize("preset", ["gpt2-124m", "llama3.2-1b", "llama2-7b", "llama3-8b", "llama3-70b"])
@pytest.mark.parametrize("tensor", [2, 4])
def test_the_default_pieces_are_within_a_percent_of_the_planners_best(preset, tensor):
    def seconds(pieces):
        settings = {"parallel": {"tensor": tensor, "fsdp": 2, "tensor_overlap": pieces}}
        return sum(estimate_own_layout(Config.load(preset, settings), 8, GPUS["H100"]).time)

    assert seconds(None) <= 1.01 * min(map(seconds, (1, 2, 4)))


def test_nccl_is_held_to_the_sms_that_the_kernels_leave():
    config = Config.load("llama3-8b", {"parallel": {"fsdp": 8, "nccl_sms": 12}})
    layout = make_layout(config, 8, H100)
    target = H100.leaving(layout.nccl_sms)
    options = compiler_options(config, layout, target)
    assert target.multiprocessors == 120
    assert options["xla_gpu_nccl_collective_max_nchannels"] == options["xla_gpu_nccl_p2p_max_nchannels"] == 12


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        ({"expert_overlap": 2}, "expert_overlap has no effect without expert"),
        ({"pipeline_combined": True}, "pipeline_combined has no effect without pipeline"),
        ({"pipeline": 2, "pipeline_combined": True, "pipeline_overlap": True}, "set only one"),
        ({"pipeline": 2, "pipeline_data_overlap": True, "pipeline_schedule": "zero_bubble"}, "needs pipeline_schedule"),
        ({"nccl_sms": 65}, "64"),
    ],
)
def test_an_overlap_that_cannot_work_is_refused(parallel, message):
    with pytest.raises(InputError, match=message):
        Config.load("tiny-moe", {"parallel": parallel})


@pytest.mark.parametrize("width", [5, 128, 300])
@pytest.mark.parametrize("role", [INPUT, GRADIENT])
@pytest.mark.parametrize("name", ["current", "blockwise"])
def test_packed_rows_give_a_matmul_the_fp8_values_that_the_rows_would(name, role, width):
    generator = np.random.default_rng(width)
    magnitudes = generator.uniform(1, 2, (9, width)) * 2.0 ** generator.integers(-4, 4, (9, 1))
    x = jnp.asarray(magnitudes * generator.choice([-1, 0, 1], (9, width)), jnp.bfloat16)
    recipe = Recipe(name)
    packed = pack_rows(x, recipe.dtype(role))
    arrived = unpack_rows(packed, recipe.dtype(role), width).astype(x.dtype)
    found, wanted = (recipe.operand(rows, role, None).plain.restored for rows in (arrived, x))
    np.testing.assert_array_equal(found, wanted)
    assert packed.dtype == np.uint8 and packed.shape[1] % 16 == 0
    assert not unpack_rows(0 * packed, recipe.dtype(role), width).any()
