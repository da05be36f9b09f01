"""Quantized SmolLM2, as compressed-tensors and transformers run it."""

import pydoc_data.topics

import pytest
import transformers

from mxla.api.exporting import export_model
from tests.data.files import write
from tests.inference.test_quantization import perplexity, windows
from tests.pretrained import opened
from tests.published.fetch import SMOLLM2
from tests.support import exhaustive

pytestmark = pytest.mark.published


@pytest.mark.parametrize("kind", [exhaustive("fp8"), "int8"])
def test_the_perplexity_stays_within_3_percent(kind, tmp_path):
    text = " ".join(pydoc_data.topics.topics["specialnames"].split())[:7000]
    settings = {"train.seq_len": 256, "data.add_end": False}
    report = export_model(
        SMOLLM2, tmp_path / "out", quantize=kind, paths=write(tmp_path, {"a.txt": text}), overrides=settings
    )
    rows = windows(transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text).input_ids, 256, True)
    before, after = (perplexity(opened(folder), rows) for folder in (SMOLLM2, tmp_path / "out"))
    assert after < 1.03 * before and report["perplexity_before"] == pytest.approx(before, rel=1e-4)
    # Across 30 layers, rounding tips some activations to the next FP8 number.
    assert report["perplexity_after"] == pytest.approx(after, rel=1e-2 if kind == "fp8" else 1e-4)
