"""Describes the GPT-style decoder to the rest of mxla: which features it supports, and how its blocks are built.

A family is a kind of model, such as a decoder, BERT or T5, and `mxla.models.table` lists them all. The defaults of
`ModelFamily` are a decoder's, so little is overridden here.
"""

from typing import TYPE_CHECKING

from mxla.models.family import ModelFamily

if TYPE_CHECKING:
    from mxla.runtime.blocks import Architecture
    from mxla.sharding.layout import Layout


class Decoder(ModelFamily):
    """A causal language model that reads only tokens. Every command supports it."""

    supports_kv_cache = True
    supports_quantization = True
    supports_megatron_export = True

    def architecture(self, layout: "Layout") -> "Architecture":
        """Returns the model's blocks for this parallel layout, not yet built."""
        from mxla.models.decoder.architecture import decoder  # Here, so that the class can be used without Flax.

        return decoder(self.model, layout)
