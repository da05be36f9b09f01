"""Mamba-2's selective scan (Dao and Gu, 2024): state = exp(log_decay) state + outer(x, b), and y = state @ c.

The state is zero before a token that `starts` a document.

Array names end in their dimensions: B batch, S sequence, T tokens of the flattened batch, H heads, P a head's channels,
N the state's size, G the groups of heads that share b and c, R the heads of a group (in a kernel, a warpgroup's rows),
C chunks, and Q the tokens of one.
"""
