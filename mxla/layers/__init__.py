"""The mathematics of each kind of block, and LoRA and FP8 as transforms of any architecture."""
