"""Flash attention: Pallas kernels from Ampere on, cuDNN, and XLA for everything else.

Array names end in their dimensions: B batch, S sequence, T tokens of the flattened batch, H query heads, G key/value
heads, Q query heads that share one, K key size and V value size. R and C are a tile's rows and columns, and N counts
tiles. `lse` is the log-sum-exp of a query's scores, and `do` the output's gradient.
"""
