"""Sends one alert to syslog or to an HTTP address."""

import json
import os
import socket
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from tracecrf.errors import TracecrfError
from tracecrf.live.alerts import Event

PRIORITIES = ("Emergency", "Alert", "Critical", "Error", "Warning", "Notice", "Informational", "Debug")
"""Falco's, numbered as syslog's severities are."""
TIMEOUT_SECONDS = 10.0
_AUTHPRIV = 10
"""The facility whose log only root reads: alerts hold paths."""
_LONGEST_MESSAGE = 8000
"""rsyslog cuts a message at 8,096 bytes, its own header included."""
_BUSY = (408, 429, 502, 503, 504)
_RETRIES, BACKOFF_SECONDS = 4, 0.1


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
        text, longest = json.dumps(event) if self._as_json else event["output"], _LONGEST_MESSAGE
        while self._as_json and len(text) > _LONGEST_MESSAGE:
            longest = longest * 3 // 4
            text = json.dumps(_shortened(event, longest))
        message = (
            f"<{code}>tracecrf[{os.getpid()}]: {text.encode()[:_LONGEST_MESSAGE].decode(errors='ignore')}"
        )
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
                connection.settimeout(TIMEOUT_SECONDS)
                connection.connect(str(self._path))
                connection.send(message.encode())
        except OSError as error:
            raise UnavailableError(error.strerror or str(error)) from None


def _shortened(value: Any, longest: int) -> Any:
    """Cuts every text and list in an event. Its evidence goes whole, since a part could not be accepted."""
    if isinstance(value, dict):
        return {key: _shortened(item, longest) for key, item in value.items() if key != "tracecrf.evidence"}
    if isinstance(value, list):
        return [_shortened(item, longest) for item in value[: 1 + longest // 64]]
    return f"{value[:longest]}..." if isinstance(value, str) and len(value) > longest else value


class Http:
    """Any part of an address may be a secret, so no message quotes it, or an error that might."""

    name = "the HTTP address"

    def __init__(self, url: str) -> None:
        import requests
        from requests.adapters import HTTPAdapter, Retry

        try:
            requests.Request("POST", url).prepare()
            is_valid = urlsplit(url).scheme in ("http", "https")
        except ValueError:
            is_valid = False
        if not is_valid:
            raise TracecrfError("--http takes an address such as http://localhost:2801/")
        # A 5xx may be the fault of one alert, which must not hold up the others for ever.
        retry = Retry(
            _RETRIES,
            connect=0,
            read=False,
            other=0,
            allowed_methods=None,
            status_forcelist=[*_BUSY, *range(500, 600)],
            backoff_factor=BACKOFF_SECONDS,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        self._url, self._session = url, requests.Session()
        self._session.mount(f"{urlsplit(url).scheme}://", HTTPAdapter(max_retries=retry))

    def send(self, event: Event) -> None:
        import requests

        try:  # A redirect would turn into a GET, and the answer's body could be endless.
            with self._session.post(
                self._url, json=event, timeout=TIMEOUT_SECONDS, allow_redirects=False, stream=True
            ) as answer:
                status = answer.status_code
        except requests.Timeout:
            raise UnavailableError("it does not answer") from None
        except requests.exceptions.SSLError:
            raise UnavailableError("TLS fails, as when its certificate is not trusted") from None
        except requests.ConnectionError:
            raise UnavailableError("the connection fails") from None
        reason = f"it answers with status {status}"
        if status in _BUSY:
            raise UnavailableError(reason)
        if status >= 300:
            raise RefusedError(reason)
