"""Facts about a model's family that follow from the settings alone, for code that lies below `mxla.models`."""

from mxla.config.root import Config


def vit_tensor_parallel_size(config: Config) -> int:
    """Returns the number of devices that split the vision encoder's weights. It is 1 for a model without one."""
    if config.model.vision is None:
        return 1
    return config.parallel.vision_tensor or config.parallel.tensor
