import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pytest_plugins = ["detection_fixtures", "training_fixtures"]


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACECRF_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of the named data sets. Tests never download them."""
    if not os.environ.get("TRACECRF_DATA"):
        pytest.skip("TRACECRF_DATA is not set")
    return Path(os.environ["TRACECRF_DATA"])


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requests.append(name)
        if name not in self.server.files:
            self.send_error(404)
            return
        content = self.server.files[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.stop_after])
        self.server.may_close.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def file_server(monkeypatch):
    """Serves `files` at `url` on the loopback interface.

    A response ends after `stop_after` bytes, and its connection stays open while `may_close` is clear.
    """
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.files, server.requests, server.stop_after = {}, [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.may_close = threading.Event()
        server.may_close.set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.may_close.set()
        server.shutdown()
