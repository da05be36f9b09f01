"""Keeps web pages away from a server that listens on loopback and has no API key.

A page in the user's browser can send requests to loopback, and the `Origin` header then names its site. If the site
makes its own name resolve to this machine (DNS rebinding), the page can read the replies too, and `Host` has that name.
"""

import ipaddress
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mxla.inference.server.refusals import RefusalError

# A host with an optional port. Group 1 is an IPv6 address without its brackets, and group 2 a name or an IPv4 address.
_HOST = r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?"
_HEADER_PATTERNS = {"Host": re.compile(_HOST), "Origin": re.compile(rf"https?://{_HOST}")}


def is_loopback(host: str) -> bool:
    """Returns whether `host` is a loopback address, `localhost` or a name under it. No name is resolved."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def local_only(app: ASGIApp, name: str, count_refusal: Callable[[], object]) -> ASGIApp:
    """Wraps `app` so that a request gets a 403 if its `Host` or `Origin` is neither loopback nor `name`."""

    def is_local(header: str, value: str) -> bool:
        match = _HEADER_PATTERNS[header].fullmatch(value.lower())
        if not match:
            return False
        host = match[1] or match[2]
        return is_loopback(host) or host == name.lower()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        for header in _HEADER_PATTERNS:
            if not all(is_local(header, value) for value in headers.getlist(header)):
                count_refusal()
                message = f"The {header} header names another site. Only a server with --api-key answers such requests."
                await JSONResponse(RefusalError(403, message).body, 403)(scope, receive, send)
                return
        await app(scope, receive, send)

    return guarded
