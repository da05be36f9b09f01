"""Turns conversations into tokens and a loss mask, through a chat template."""
