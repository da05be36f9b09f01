"""The model families, each built as a sequence of blocks.

`table.py` lists the families, and `family.py` says what the rest of mxla may ask of one. Each has a folder, with its
blocks in `architecture.py`, its training samples in `samples.py` and all its other facts in `family.py`.
"""
