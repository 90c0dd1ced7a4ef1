"""PHP-FPM: the application in `pages/`, spoken to over FastCGI as a web server would."""

import os
import shutil
import signal
import socket
import struct
from pathlib import Path
from urllib.parse import urlencode

from benchmarks.harness import require

from servers import site
from servers.base import HOST, IS_ROOT, Mix, Server, wait_until

CONFIG = """
pid = {home}/run/php.pid
error_log = {home}/log/php.log
daemonize = no
[www]
{user}
listen = {home}/run/php.sock
listen.mode = 0600
access.log = {home}/log/access.log
pm = dynamic
pm.max_children = 6
pm.min_spare_servers = 1
pm.max_spare_servers = 3
pm.max_requests = 300
env[PATH] = /usr/bin:/bin
env[BACKEND] = {backend}
env[STRANGER] = {stranger}
"""
SETTINGS = """
display_errors = off
log_errors = on
ffi.enable = true
error_log = {home}/log/errors.log
sys_temp_dir = {home}/tmp
session.save_path = {home}/data/sessions
session.gc_maxlifetime = 20
session.gc_divisor = 200
opcache.lockfile_path = {home}/tmp
"""
BEGIN, END, PARAMETERS, INPUT, OUTPUT = 1, 3, 4, 5, 6


def records(kind: int, data: bytes) -> bytes:
    parts = [data[start : start + 65_000] for start in range(0, len(data), 65_000)] + [b""] * (kind != BEGIN)
    return b"".join(struct.pack("!BBHHxx", 1, kind, 1, len(part)) + part for part in parts)


class Php(Server):
    name, stop_signal, keep_alive = "php", signal.SIGQUIT, 0

    def install(self) -> None:
        site.publish(self.home / "www", self.random, 300)
        for number, word in enumerate(site.WORDS):
            self.put(f"app/plugins/{word}/{word.title()}.php", f"<?php echo 'plugin {number}';")
        for language in ("en", "de", "fr", "es", "ja", "pt_BR"):
            self.put(f"app/languages/{language}/messages.json", '{"hello": "hello"}')
        for folder in ("sessions", "cache"):
            (self.home / "data" / folder).mkdir()

    def configure(self) -> list[str | Path]:
        shutil.copytree(Path(__file__).with_name("pages"), self.home / "www", dirs_exist_ok=True)
        site.publish(self.home / "www", self.random, 10)
        self.files, self.uploads = site.ranked_files(self.home / "www", self.random), []
        self.month = site.upload_folder(self.home / "www/uploads")
        self.sessions = [self.random.randbytes(13).hex() for _ in range(40)]
        user = "user = nobody\ngroup = nogroup" * IS_ROOT
        config = CONFIG.format(
            home=self.home, user=user, backend=self.backend.port, stranger=self.stranger.port
        )
        settings = self.put("etc/php.ini", SETTINGS.format(home=self.home))
        return [
            max(Path("/usr/sbin").glob("php-fpm*")),
            "-c",
            settings,
            "-y",
            self.put("etc/fpm.conf", config),
        ]

    def connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(self.home / "run/php.sock"))
        connection.settimeout(120)
        return connection

    def message(self, page: str, query: dict, upload: bytes = b"") -> bytes:
        head = b'--part\r\nContent-Disposition: form-data; name="file"; filename="file"\r\n\r\n'
        body = upload and head + upload + b"\r\n--part--\r\n"
        parameters = {
            "SCRIPT_FILENAME": f"{self.home}/www/{page}",
            "SCRIPT_NAME": f"/{page}",
            "REQUEST_METHOD": "POST" if body else "GET",
            "QUERY_STRING": urlencode(query),
            "CONTENT_TYPE": "multipart/form-data; boundary=part" if body else "",
            "CONTENT_LENGTH": str(len(body)),
            "HTTP_COOKIE": f"PHPSESSID={self.random.choice(self.sessions)}" * (self.random.random() < 0.85),
        }
        pairs = [(name.encode(), value.encode()) for name, value in parameters.items()]
        packed = b"".join(struct.pack("!BI", len(n), len(v) | 1 << 31) + n + v for n, v in pairs)
        return records(BEGIN, b"\0\1" + bytes(6)) + records(PARAMETERS, packed) + records(INPUT, body)

    def ask(self, page: str, upload: bytes = b"", **query: object) -> bytes | None:
        """The answer's body, or None for a missing page."""
        output, kind = b"", None
        with self.client() as connection, connection.makefile("rb") as stream:
            connection.sendall(self.message(page, query, upload))
            while kind != END:
                kind, size, padding = struct.unpack("!xBxxHBx", stream.read(8))
                output += stream.read(size + padding)[:size] * (kind == OUTPUT)
        require(not output.startswith(b"Status: 5"), f"{page} failed; see {self.home / 'log'}")
        return None if output.startswith(b"Status: 404") else output.partition(b"\r\n\r\n")[2]

    def mix(self) -> Mix:
        number = self.random.randrange
        return {
            self.browse: 520,
            lambda: self.ask("download.php", file=site.popular(self.random, self.files)): 170,
            lambda: self.ask("download.php", file=site.broken_link(self.random)): 15,
            lambda: self.visit(f"{self.random.choice(site.WORDS)}.php"): 15,
            lambda: self.ask(
                "account.php", do=self.random.choice(["in", "view", "view", "view", "out"])
            ): 120,
            lambda: self.ask("stock.php", item=number(500)): 100,
            self.upload: 30,
            self.revisit_upload: 15,
            lambda: self.ask("export.php", rows=number(1, 300)): 8,
            self.abort: 5,
            self.reload: 0.6,
            self.rotate_logs: 0.6,
        }

    def browse(self) -> None:
        language = self.random.choices(["en", "de", "fr", "es", "ja", "pt_BR"], [900, 60, 30, 8, 1, 0.3])[0]
        plugin = site.WORDS[min(int(self.random.expovariate(0.25)), len(site.WORDS) - 1)]
        self.ask("index.php", article=int(500 ** self.random.random()), language=language, plugin=plugin)

    def visit(self, path: str) -> bool:
        """Whether the page exists."""
        return self.ask(path) is not None

    def upload(self, name: str = "", body: bytes = b"") -> Path:
        path = f"{self.month}/{name or site.media_name(self.random)}"
        self.ask("upload.php", body or site.content(self.random), name=path)
        self.uploads.append(f"uploads/{path}")
        return self.home / "www/uploads" / path

    def revisit_upload(self) -> None:
        if self.uploads:
            page = self.random.choice(["download.php", "download.php", "remove.php"])
            self.ask(page, file=self.random.choice(self.uploads))

    def abort(self) -> None:
        """Stops within an upload, or does not wait for the answer."""
        upload = self.message("upload.php", {"name": f"{self.month}/a.jpg"}, b"x" * 60_000)[:30_000]
        with self.client() as connection:
            connection.sendall(self.random.choice([upload, self.message("export.php", {"rows": 300})]))

    def reload(self) -> None:
        self.signal_and_wait(signal.SIGUSR2, "ready to handle connections")

    def rotate_logs(self) -> None:
        super().rotate_logs()
        self.signal_and_wait(signal.SIGUSR1, "access log file re-opened")

    def signal_and_wait(self, number: signal.Signals, message: str) -> None:
        before = self.log.read_text().count(message)
        os.kill(self.pid, number)
        wait_until(lambda: self.log.read_text().count(message) > before, message)

    def read_file(self, path: str) -> bytes:
        return self.ask("download.php", file=f"../{path}") or b""

    def write_file(self, path: str, text: str) -> None:
        self.ask("upload.php", text.encode(), name=f"../../{path}")

    def remove_file(self, path: str) -> None:
        self.ask("remove.php", file=f"../{path}")

    def run_shell(self, command: str) -> bytes:
        return self.ask("status.php", command=command) or b""

    def call_stranger(self) -> None:
        self.ask("stock.php", item=1, peer="STRANGER")

    def run_code(self, code: str) -> bytes:
        """Through a page in ordinary use, so that opening the page gives nothing away."""
        return self.ask("export.php", formula=code) or b""

    def append_file(self, path: str, text: str) -> None:
        self.run_code(f"file_put_contents(HOME . '/{path}', '{text}', FILE_APPEND);")

    def copy_out(self) -> bool:
        """Downloads every upload or every plugin's source, or gathers the media in one request."""
        paths = self.files_in(self.vary("www/uploads", "app/plugins", "www/media"))
        if paths[0].startswith("www/media"):
            copies = [self.run_code("array_map('readfile', glob(HOME . '/www/media/*/*/*'));")]
        else:
            copies = [self.read_file(path) for path in paths]
        return sum(map(len, copies)) == sum((self.home / path).stat().st_size for path in paths)

    def answer_on(self, port: int) -> bool:
        """Finishes the request, and then waits for one caller."""
        answer = self.run_code(
            f"$door = stream_socket_server('tcp://{HOST}:{port}') or exit; echo 'open';"
            "fastcgi_finish_request(); fwrite(stream_socket_accept($door), 'hello');"
        )
        require(answer == b"open", f"PHP could not listen on port {port}")
        with socket.create_connection((HOST, port), timeout=120) as caller:
            return caller.recv(5) == b"hello"
