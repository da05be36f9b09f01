"""The decoder's entry in the table of families."""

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
        from mxla.models.decoder.architecture import decoder

        return decoder(self.model, layout)
