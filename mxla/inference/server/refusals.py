"""The server's error replies, in the format of OpenAI's API."""

from typing import Any


class RefusalError(Exception):
    """An error for the client, with its HTTP `status` and JSON `body`. `param` names the field that is at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        if status >= 500:
            error_type = "server_error"
        elif status == 429:
            error_type = "rate_limit_error"
        else:
            error_type = "invalid_request_error"
        self.status = status
        self.body: dict[str, Any] = {"error": {"message": message, "type": error_type, "param": param, "code": code}}
