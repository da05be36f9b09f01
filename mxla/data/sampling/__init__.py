"""Cuts token files into training samples, and decides their order."""
