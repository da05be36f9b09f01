"""Runs the `mxla` command as a user does, in a process of its own."""

import os
import subprocess
import sys


def mxla_command(*arguments, **environment):
    command = [sys.executable, "-m", "mxla", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)
