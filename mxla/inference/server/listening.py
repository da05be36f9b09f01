"""The socket, and uvicorn on it."""

import logging
import socket

import uvicorn

from mxla.errors import InputError, JobError
from mxla.inference.engine import Engine
from mxla.inference.server.app import make_app
from mxla.inference.server.bodies import Served
from mxla.inference.server.local import is_loopback, local_only
from mxla.inference.server.service import Service

_LAST_SECONDS = 30  # That requests get to finish after a signal.
_log = logging.getLogger(__name__)


def bound(host: str, port: int) -> socket.socket:
    """Clients wait in its backlog while the model loads."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host!r}, port {port}: {error}. Give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it, and stream at once.
    return listener


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, served: Served, *, queued: int, api_key: str | None) -> None:
        self._served, self._guarded = served, bool(api_key)
        self.service = Service(engine, queued, lambda: setattr(self, "should_exit", True))
        self._app = app = make_app(served, self.service, api_key)
        super().__init__(
            uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_LAST_SECONDS)
        )

    def serve_on(self, listener: socket.socket, name: str = "localhost") -> None:
        """Until a signal, or until `should_exit` is set. `name` is the host that the listener was bound by."""
        host, port = listener.getsockname()[:2]
        if not self._guarded and is_loopback(host):
            self.config.app = local_only(self._app, name, self.service.metrics.refusals.labels(403).inc)
        elif not self._guarded:
            _log.warning("anyone who can reach this machine can use the model: set MXLA_API_KEY")
        _log.info("serving %s at http://%s:%d", self._served.name, f"[{host}]" if ":" in host else host, port)
        try:
            self.run([listener])
        finally:
            self.service.close()
        if self.service.failure:
            raise JobError(f"The engine has failed: {self.service.failure}")
