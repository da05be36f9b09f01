"""Checks a translated Megatron job without touching a device, and writes it as YAML.

This serves `mxla megatron --check` and `--write-config`. A `Translation` is a parsed Megatron-LM command line, and a
`MegatronJob` the mxla config that it gives on some number of GPUs. A layout is the size of each kind of parallelism.
"""

import math
from pathlib import Path

from mxla.checkpoint.megatron_folders import require_outside
from mxla.checkpoint.source import weight_shapes
from mxla.config import Config
from mxla.config.blocks.encoder import encoder_spec
from mxla.config.stages import check_stages
from mxla.errors import InputError
from mxla.formats.megatron.rules import naming_flags
from mxla.megatron.translation import MegatronJob, Translation
from mxla.models.flops import flops_by_layer
from mxla.models.tokenization import resolve_with_tokenizer
from mxla.planning.shapes import Shapes
from mxla.runtime.pipeline.split import split_layers
from mxla.sharding.layout import make_layout
from mxla.sharding.sizes import check_model, micro_batch_size


def checked(translation: Translation, gpus: int | None, *, read_tokenizer: bool = False) -> MegatronJob:
    """Builds the job for `gpus` devices, and checks that its model and batch fit its layout. No device is touched.

    With `gpus=None`, the job gets the fewest devices that its parallel sizes allow. An error names the Megatron flag of
    each mxla setting that it mentions. With `read_tokenizer`, the tokenizer's files are opened to learn its size.
    """
    job = translation.job(gpus, read_tokenizer=read_tokenizer)
    with naming_flags():
        # Fills in unset sizes, such as the vocabulary's, for the checks alone. The returned job leaves them unset.
        config = resolve_with_tokenizer(job.config, tokenizer=None)
        check_stages(config)
        layout = make_layout(config, job.gpus)
        micro_batch_size(config, layout)  # Called for its checks, as is `split_layers` below.
        check_model(config.model, layout)
        if layout.pipeline > 1:
            split_layers(config.parallel, *flops_by_layer(config.model, config.train.seq_len))
    return job


def parameters(config: Config) -> int | None:
    """Returns the number of parameters, or None if the size of the vocabulary is not known yet.

    As in Megatron, the count includes the vocabulary's padding and the layers of multi-token prediction.
    """
    if config.model.vocab_size is None:
        return None
    if encoder_spec(config.model):  # The planner's shapes cover a single stack of layers.
        return sum(math.prod(shape) for shape in weight_shapes(config.model).values())
    shapes = Shapes(config.model, config.train.seq_len)
    return shapes.parameters + shapes.mtp_parameters


def write_config(config: Config, file: Path) -> None:
    """Writes the config as YAML. Refuses to replace other content, or to write into a Megatron checkpoint."""
    require_outside(file)
    text = config.to_yaml()
    if file.exists() and file.read_bytes() != text.encode():
        raise InputError(f"{file} is in the way: remove it, or give another name.")
    file.write_text(text, encoding="utf-8")
