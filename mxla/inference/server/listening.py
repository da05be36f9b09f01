"""Opens the socket of `mxla serve`, and runs the HTTP server, uvicorn, on it.

The `Engine` generates text with continuous batching, and has a slot for each sequence that it decodes at once. A
`Service` runs it in a thread, `make_app` defines the routes, and `ServedModel` turns requests into token ids.
"""

import logging
import socket

import uvicorn

from mxla.errors import InputError, JobError
from mxla.inference.engine import Engine
from mxla.inference.server.app import make_app
from mxla.inference.server.bodies import ServedModel
from mxla.inference.server.refusals import is_loopback, local_only
from mxla.inference.server.service import Service

_SHUTDOWN_SECONDS = 30  # How long requests in progress may go on after a signal.
_log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    """Returns a socket that listens on `host` and `port`. Clients wait in its backlog while the model loads."""
    try:
        address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=address_family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host!r}, port {port}: {error}. Give another --host or --port.") from None
    # Connections inherit this option, so that each streamed token is sent at once.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    """The HTTP server for one engine. At most `queued` sequences wait for a slot. It exits if the engine fails."""

    def __init__(self, engine: Engine, served: ServedModel, *, queued: int, api_key: str | None) -> None:
        self._served = served
        self._has_api_key = bool(api_key)
        self.service = Service(engine, queued, on_failure=self._request_exit)
        self._app = make_app(served, self.service, api_key)
        super().__init__(
            uvicorn.Config(self._app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
        )

    def serve_on(self, listener: socket.socket, name: str = "localhost") -> None:
        """Serves until a signal arrives or `should_exit` is set. `name` is the host name that `listener` was given.

        It then stops the engine's thread, so a server can serve only once. Raises `JobError` if the engine has failed.
        """
        host, port = listener.getsockname()[:2]
        if not self._has_api_key:
            if is_loopback(host):
                # Without a key, a web page in a local browser could reach the server. So a request whose Host or
                # Origin header names another site gets a 403.
                count_refusal = self.service.metrics.refusals.labels(403).inc
                self.config.app = local_only(self._app, name, count_refusal)
            else:
                _log.warning("anyone who can reach this machine can use the model: set MXLA_API_KEY")
        url_host = f"[{host}]" if ":" in host else host
        _log.info("serving %s at http://%s:%d", self._served.name, url_host, port)
        try:
            self.run([listener])
        finally:
            self.service.close()
        if self.service.failure:
            raise JobError(f"The engine has failed: {self.service.failure}")

    def _request_exit(self) -> None:
        self.should_exit = True
