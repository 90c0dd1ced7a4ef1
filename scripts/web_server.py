"""A small web server on the loopback interface, and a client for it, for trying `watch` on a real program.

/shell and /peek stand in for intrusions. They only read world-readable files, and send nothing back.
"""

import argparse
import contextlib
import http.client
import json
import random
import sqlite3
import subprocess
import time
from http.server import HTTPServer, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path == "/shell":
            subprocess.run("id; cat /etc/passwd; ls /", shell=True, stdout=subprocess.DEVNULL, check=False)
        elif self.path == "/peek":
            for path in sorted(Path("/etc").glob("*.conf"))[:8]:
                with contextlib.suppress(OSError):
                    path.resolve().read_bytes()
        elif self.path == "/quit":
            Thread(target=self.server.shutdown).start()
        elif self.path != "/notes":
            return super().do_GET()
        return self.answer("select text from notes order by rowid desc limit 20")

    def do_POST(self) -> None:
        self.answer(
            "insert into notes values (?)", self.rfile.read(int(self.headers["Content-Length"])).decode()
        )

    def answer(self, query: str, *values: str) -> None:
        with contextlib.closing(sqlite3.connect(Path(self.directory, "notes.db"))) as database, database:
            database.execute("create table if not exists notes (text)")
            body = json.dumps(database.execute(query, values).fetchall()).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def serve(folder: Path, threads: bool) -> None:
    """Writes its port to `folder/port`, and runs until /quit."""
    (folder / "files").mkdir(parents=True, exist_ok=True)
    for number in range(12):
        (folder / "files" / f"{number}.txt").write_bytes(b"x" * 3**number)
    kind = ThreadingHTTPServer if threads else HTTPServer
    with kind(("127.0.0.1", 0), lambda *request: Handler(*request, directory=folder)) as server:
        (folder / "port.new").write_text(str(server.server_port))
        (folder / "port.new").rename(folder / "port")
        server.serve_forever()


def request(port: int, method: str, path: str, body: str | None = None, **headers: str) -> None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(
            method, path, body, {key.replace("_", "-"): value for key, value in headers.items()}
        )
        connection.getresponse().read()


def browse(port: int, requests: int, generator: random.Random) -> None:
    for _ in range(requests):
        file = f"/files/{generator.randrange(12)}.txt"
        kinds = [
            ("GET", file, None, {}),
            ("GET", "/notes", None, {}),
            ("POST", "/notes", "n" * generator.randrange(1, 20_000), {}),
            ("GET", "/missing", None, {}),
            ("GET", file, None, {"If_Modified_Since": "Fri, 01 Jan 2100 00:00:00 GMT"}),
            ("HEAD", file, None, {}),
            ("GET", "/files/", None, {}),
            ("GET", "/files", None, {}),
            ("DELETE", file, None, {}),
        ]
        method, path, body, headers = generator.choices(kinds, [40, 15, 12, 10, 8, 5, 5, 3, 2])[0]
        request(port, method, path, body, **headers)
        if generator.random() < 0.005:
            time.sleep(generator.uniform(0.4, 1.6))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", action="store_true", help="a thread per request")
    arguments = parser.parse_args()
    serve(arguments.folder, arguments.threads)
