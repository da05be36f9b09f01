"""Attention over a paged KV cache, for generation. It has no gradient.

Array names end in their dimensions: B batch, S new tokens, H query heads, G key/value heads, K key size and V value
size. N counts pages, C a page's tokens, P the columns of a row's page table, and R the queries of a group's heads.
"""
