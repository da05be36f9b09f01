"""Post-training quantization for `mxla export --quantize`: reads the data, calibrates and reports the perplexity."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from mxla.checkpoint.source import SavedModel, Weights
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.devices import find_devices
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.formats.huggingface.compressed import Kind, Quantization
from mxla.inference.calibration import calibrate
from mxla.inference.calibration_data import calibration_batches
from mxla.monitoring.progress import progress_bar

DEFAULT_SAMPLES = 48
_MAX_LOSS = 700  # A little above this, the perplexity overflows a float.
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Quantizer:
    """The callback that the Hugging Face export asks for the quantization scales. The call fills in `report`."""

    source: SavedModel
    kind: Kind
    paths: Sequence[str]  # The calibration data. If empty, the model's own training data.
    num_samples: int | None
    user_settings: Mapping[str, Any]
    report: dict[str, Any] = dataclasses.field(default_factory=dict, init=False)

    def __call__(self, weights: Weights, model: ModelConfig, hf_model_type: str, dtype: str) -> Quantization:
        """Calibrates scales for the weights as they would be exported without quantization, in the type `dtype`."""
        unquantized = []
        if hf_model_type == "mamba2" and self.kind == "int8":
            unquantized.append("mamba.down.weight")  # transformers cannot build its Mamba-2 class with this one packed.
        num_samples = self.num_samples or DEFAULT_SAMPLES
        calibration, held_out = calibration_batches(self.source, self.paths, num_samples, self.user_settings)

        find_devices(local=True)
        use_compilation_cache()
        num_blocks = len(model.blocks) + 2  # With the embedding and the LM head.
        with progress_bar("calibrating", num_blocks) as advance:
            result = calibrate(
                weights,
                model,
                dtype,
                kind=self.kind,
                spared=unquantized,
                samples=calibration,
                held_out=held_out,
                advance=advance,
            )

        if not (result.before < _MAX_LOSS and result.after < _MAX_LOSS):  # Written so that NaN is refused too.
            raise InputError(
                f"The loss is {result.before}, and {result.after} once quantized: the weights are damaged."
            )
        self.report = {
            "quantization": self.kind,
            "perplexity_before": math.exp(result.before),
            "perplexity_after": math.exp(result.after),
            "tokens": sum(int(batch["loss_mask"].sum()) for batch in held_out),
        }
        if result.after - result.before > math.log(1.05):
            _log.warning("the perplexity rises by more than 5%%: consider more --samples, or the other format")
        return result.quantization
