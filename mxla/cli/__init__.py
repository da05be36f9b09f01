"""The commands. Each parses its arguments, calls the library and prints the result.

A command's docstring and the `help` of its options are what `--help` shows. A command imports the library inside its
function, so that `--help` does not wait for JAX.
"""
