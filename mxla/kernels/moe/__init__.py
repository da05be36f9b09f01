"""The experts of an MoE layer: grouped matmuls on rows that are sorted by expert, and the permutation of tokens.

Array names end in their dimensions: T tokens, R rows (a token's copy for one expert), E experts, D the model's width, F
an expert's hidden size, P parts of the up projection, and N tiles. `gates` are the routing weights.
"""
