"""The model families, each built as a sequence of blocks."""
