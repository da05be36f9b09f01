"""The rates at which a GPU is taken to work, as fractions of its data sheet's peaks. None was measured with mxla.

The planner's estimate and `python -m benchmarks roofline` both use them. Each is an H100's rate over that GPU's peak.
cuBLAS's and attention's come from published benchmarks of cuBLAS and FlashAttention-3, and the grouped matmul's from
CUTLASS's.
"""

from mxla.cluster.gpus import GPUS

_H100 = GPUS["H100"]

MATMUL = 700 / _H100.tflops  # cuBLAS on large matrices.
FP8_SPEEDUP = 1.8  # Of a matmul in FP8 over the same in bfloat16.
GROUPED_MATMUL = 600 / _H100.tflops  # mxla's own matmul kernels.
MEMORY = 3000 / _H100.memory_gbps
LAUNCH_SECONDS = 2e-6  # What each kernel adds.
HOST_WAIT_SECONDS = 2e-5  # What each iteration adds to a loop whose length only the device knows.


def attention(key_size: int) -> float:
    """Returns a fused attention kernel's rate, over all the matmuls that it executes.

    Those include the scores that the backward pass computes again, and the masked part of a tile on the diagonal.
    """
    if key_size <= 64:
        return 450 / _H100.tflops
    if key_size <= 128:
        return 600 / _H100.tflops
    return 550 / _H100.tflops
