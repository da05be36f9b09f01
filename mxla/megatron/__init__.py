"""Translates a Megatron command line into an mxla run, for `mxla megatron`."""
