"""The optimizers, with master weights, loss scaling and CPU offloading."""
