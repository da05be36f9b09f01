"""Keeps web pages away from a server that has no key and listens on loopback.

A page can send requests there, and names its site in `Origin`. If it makes its own name resolve to this machine, it can
read the answers too, and that name is in `Host`.
"""

import ipaddress
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mxla.inference.server.refusals import RefusalError

_HOST = r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?"
_FORMS = {"Host": re.compile(_HOST), "Origin": re.compile(rf"https?://{_HOST}")}


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def local_only(app: ASGIApp, name: str, count_refusal: Callable[[], object]) -> ASGIApp:
    """The app, with 403 for a request whose `Host` or `Origin` is neither loopback nor `name`."""

    def is_local(header: str, value: str) -> bool:
        found = _FORMS[header].fullmatch(value.lower())
        host = (found[1] or found[2]) if found else ""
        return bool(host) and (is_loopback(host) or host == name.lower())

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        foreign = [header for header in _FORMS for value in headers.getlist(header) if not is_local(header, value)]
        if not foreign:
            return await app(scope, receive, send)
        count_refusal()
        message = f"The {foreign[0]} header names another site. Only a server with --api-key answers such requests."
        await JSONResponse(RefusalError(403, message).body, 403)(scope, receive, send)

    return guarded
