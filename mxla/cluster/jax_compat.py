"""The private names of JAX that a job of several processes needs. Check these first when JAX is upgraded.

`cluster/distributed.py` uses them when it joins the processes, as `torch.distributed.init_process_group` would.
JAX is imported inside the functions, so that the launcher and `mxla --help` need not wait for it.
"""

import functools
from typing import Any, NamedTuple


class RuntimeState(NamedTuple):
    """This process's place in JAX's distributed runtime."""

    rank: int
    size: int  # The number of processes.
    client: Any  # The connection to the coordination service: a key-value store with barriers.


def runtime_state() -> RuntimeState:
    """Reads the state of `jax.distributed`, which has no public way to reach its key-value store."""
    from jax._src.distributed import global_state

    return RuntimeState(global_state.process_id, global_state.num_processes, global_state.client)


def bind_gloo_to_loopback() -> None:
    """Makes CPU collectives listen on 127.0.0.1. Gloo would use the host name's address, and JAX has no option."""
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
