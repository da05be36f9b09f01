"""RETRO: a decoder that attends to text which is retrieved from a database."""
