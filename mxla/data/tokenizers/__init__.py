"""Tokenizers: loading, describing and exporting them, with their special tokens and chat templates."""
