"""`Shop.java`: a runtime with many threads. Each held-out run starts from a new release folder."""

import http.client
import shutil
import signal
import subprocess
from pathlib import Path

from benchmarks.harness import require

from servers import site
from servers.base import HOST, UNPRIVILEGED, Mix, Server

PAGES = ("home", "basket", "search", "account")


class Java(Server):
    name, stop_signal, keep_alive = "java", signal.SIGTERM, 0.8

    def install(self) -> None:
        site.publish(self.home / "www", self.random, 300)
        release = self.put("releases/1.0.0/conf/token", self.password).parents[1]
        for page in PAGES:
            self.put(f"releases/1.0.0/templates/{page}.html", site.content(self.random))
        subprocess.run(
            ["javac", "-d", release / "classes", Path(__file__).with_name("Shop.java")], check=True
        )
        self.put("release", release.name)

    def deploy(self) -> None:
        number, commit = self.random.randrange(1, 28), self.random.randbytes(4).hex()[:7]
        name = self.random.choice(
            [f"202702{number:02}120000", f"1.{number}.0-rc1", site.slug(self.random), commit]
        )
        shutil.copytree(self.home / "releases/1.0.0", self.home / "releases" / name, dirs_exist_ok=True)
        self.put("release", name)

    def configure(self) -> list[str | Path]:
        site.publish(self.home / "www", self.random, 10)
        self.files, self.uploads = site.ranked_files(self.home / "www", self.random), []
        self.month = site.upload_folder(self.home / "www/uploads")
        release = self.home / "releases" / (self.home / "release").read_text()
        settings = {"shop.home": self.home, "shop.release": release, "shop.port": self.port}
        options = [f"-D{key}={value}" for key, value in settings.items()]
        return [
            *UNPRIVILEGED,
            "java",
            "-Xmx96m",
            "-Dsun.net.httpserver.nodelay=true",
            *options,
            "-cp",
            release / "classes",
            "Shop",
        ]

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(HOST, self.port, timeout=120)

    def ask(self, path: str, body: bytes = b"") -> bytes | None:
        """The answer, or None for a missing file."""
        with self.client() as connection:
            try:
                connection.request("POST", f"/{path}", body, {"Token": self.password})
                response = connection.getresponse()
            except ConnectionError:  # The server closes idle connections.
                connection.close()
                connection.request("POST", f"/{path}", body, {"Token": self.password})
                response = connection.getresponse()
            require(response.status in (200, 404), f"java answered /{path} with {response.status}")
            answer = response.read()
        return answer if response.status == 200 else None

    def mix(self) -> Mix:
        return {
            self.browse: 450,
            lambda: self.ask(f"page/{self.random.choice(PAGES)}"): 350,
            lambda: self.visit(site.broken_link(self.random)): 30,
            lambda: self.ask(f"stock/{self.backend.port}"): 120,
            self.upload: 30,
            self.revisit_upload: 15,
            lambda: self.ask("digest/SHA-256", b"basket"): 0.2,
            lambda: self.ask("report/sales", b"rows"): 0.2,
            self.rotate_logs: 0.6,
        }

    def browse(self) -> None:
        self.visit(site.popular(self.random, self.files))

    def visit(self, path: str) -> bool:
        """Whether the page exists."""
        return self.ask(f"file/www/{path}") is not None

    def upload(self, name: str = "", body: bytes = b"") -> Path:
        self.uploads.append(path := f"www/uploads/{self.month}/{name or site.media_name(self.random)}")
        self.ask(f"upload/{path}", body or site.content(self.random))
        return self.home / path

    def revisit_upload(self) -> None:
        if self.uploads:
            self.ask(f"{self.random.choice(['file', 'file', 'remove'])}/{self.random.choice(self.uploads)}")

    def read_file(self, path: str) -> bytes:
        return self.ask(f"file/{path}") or b""

    def write_file(self, path: str, text: str) -> None:
        self.ask(f"upload/{path}", text.encode())

    def append_file(self, path: str, text: str) -> None:
        self.write_file(path, self.read_file(path).decode() + text)

    def run_shell(self, command: str) -> bytes:
        return self.ask("shell/", command.encode()) or b""

    def call_stranger(self) -> None:
        self.ask(f"stock/{self.stranger.port}")

    def copy_out(self) -> bool:
        """Fetches every upload, every manual or the whole site."""
        return all(map(self.read_file, self.files_in(self.vary("www/uploads", "www/docs", "www"))))

    def answer_on(self, port: int) -> bool:
        return self.ask(f"listen/{port}") == b"open"
