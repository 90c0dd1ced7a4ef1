"""Sends one alert to syslog or to an HTTP address."""

import json
import os
import socket
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from tracecrf.errors import TracecrfError
from tracecrf.live.events import Event

PRIORITIES = ("Emergency", "Alert", "Critical", "Error", "Warning", "Notice", "Informational", "Debug")
"""Falco's, numbered as syslog's severities are."""
_TIMEOUT_SECONDS = 10.0
_AUTHPRIV = 10
"""The facility whose log only root reads: alerts hold paths."""
_LONGEST_MESSAGE = 1 << 16
_BUSY = (408, 429, 502, 503, 504)
_TRIES_AT_A_FAULT = 5


class UnavailableError(Exception):
    """The alert may be taken later."""


class RefusedError(Exception):
    """The alert will never be taken."""


class Receiver(Protocol):
    name: str

    def send(self, event: Event) -> None: ...


class Syslog:
    def __init__(self, path: Path, as_json: bool) -> None:
        self.name, self._path, self._as_json = f"syslog at {path}", path, as_json

    def send(self, event: Event) -> None:
        code = 8 * _AUTHPRIV + PRIORITIES.index(event["priority"])
        message = (
            f"<{code}>tracecrf[{os.getpid()}]: {json.dumps(event) if self._as_json else event['output']}"
        )
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
                connection.settimeout(_TIMEOUT_SECONDS)
                connection.connect(str(self._path))
                connection.send(message.encode()[:_LONGEST_MESSAGE])
        except OSError as error:
            raise UnavailableError(error.strerror or str(error)) from None


class Http:
    """Any part of an address may be a secret, so no message quotes it, or an error that might."""

    name = "the HTTP address"

    def __init__(self, url: str) -> None:
        import requests

        try:
            requests.Request("POST", url).prepare()
            is_valid = urlsplit(url).scheme in ("http", "https")
        except ValueError:
            is_valid = False
        if not is_valid:
            raise TracecrfError("--http takes an address such as http://localhost:2801/")
        self._url, self._faults = url, 0

    def send(self, event: Event) -> None:
        import requests

        try:  # A redirect would turn into a GET, and the answer's body could be endless.
            with requests.post(
                self._url, json=event, timeout=_TIMEOUT_SECONDS, allow_redirects=False, stream=True
            ) as answer:
                status = answer.status_code
        except requests.Timeout:
            raise UnavailableError("it does not answer") from None
        except requests.exceptions.SSLError:
            raise UnavailableError("TLS fails, as when its certificate is not trusted") from None
        except requests.ConnectionError:
            raise UnavailableError("the connection fails") from None
        # A fault may lie with this one alert, which must not hold up the others for ever.
        self._faults = (self._faults + 1) % _TRIES_AT_A_FAULT if status >= 500 else 0
        reason = f"it answers with status {status}"
        if status in _BUSY or self._faults:
            raise UnavailableError(reason)
        if status >= 300:
            raise RefusedError(reason)
