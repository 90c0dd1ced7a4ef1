"""What the servers share: a scratch home, starting and stopping, a pool of clients, and the mix of load."""

import os
import random
import secrets
import shutil
import signal
import socket
import socketserver
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread
from typing import Any, ClassVar, TypeVar

from benchmarks.harness import require

HOST = "127.0.0.1"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
IS_ROOT = os.geteuid() == 0
UNPRIVILEGED = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] * IS_ROOT
Mix = dict[Callable[[], object], float]
Choice = TypeVar("Choice")


class Listener(socketserver.ThreadingTCPServer):
    """A peer of our own. It answers anything with a small page, and counts its connections."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, port: int) -> None:
        super().__init__((HOST, port), socketserver.BaseRequestHandler)
        self.port, self.connections = port, 0

    def finish_request(self, request: Any, client_address: object) -> None:
        self.connections += 1
        with suppress(OSError):
            request.recv(65536)
            request.sendall(b'HTTP/1.0 200 OK\r\nContent-Length: 12\r\n\r\n{"stock": 7}')


@contextmanager
def listening(port: int) -> Iterator[Listener]:
    with Listener(port) as listener:
        Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield listener
        finally:
            listener.shutdown()


def is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server((HOST, port)):
        return True
    return False


def free_port(below: int = 32_768) -> int:
    """By default from below the ephemeral range, as a service's own port is."""
    return next(filter(is_free, iter(lambda: random.randrange(2000, below), None)))


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        require(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.02)


class Server:
    """One installation in `home`, which keeps its data, ports and password from one run to the next.

    with Redis(home, seed).running(["strace", "-f", "-o", log]) as server:
        server.load(1000)
    """

    name: ClassVar[str]
    stop_signal: ClassVar[signal.Signals]
    keep_alive: ClassVar[float]
    """The chance that a client keeps its connection after a request."""

    def __init__(self, home: Path, seed: int | str = 0, variant: int = 0) -> None:
        self.home, self.random = home.resolve(), random.Random(seed)
        self.requests, self.variant = 0, variant
        self.pool: list[Any] = []
        self.pid_file, self.log = self.home / f"run/{self.name}.pid", self.home / f"log/{self.name}.log"
        is_new = not (self.home / "ports").exists()
        if is_new:
            for folder in ("run", "log", "tmp", "data", "www/uploads", ".ssh"):
                (self.home / folder).mkdir(parents=True)
            self.home.chmod(0o700)
            self.put("private/password", secrets.token_hex(16))
        self.password = (self.home / "private/password").read_text()
        if is_new:
            self.hand_over()
            self.install()
            self.put("ports", f"{free_port()} {free_port()}")
        self.port, self.backend_port = map(int, (self.home / "ports").read_text().split())

    def install(self) -> None:
        """Makes the first content."""

    def deploy(self) -> None:
        """Installs a new release, if the server has releases."""

    def configure(self) -> list[str | Path]:
        """Writes what this run needs, and returns the command."""
        raise NotImplementedError

    def connect(self) -> Any:
        raise NotImplementedError

    def browse(self) -> None:
        """The commonest request. It changes nothing, so that many can run at once."""
        raise NotImplementedError

    def mix(self) -> Mix:
        """Requests and operations, each with its weight. The weights add up to about 1,000."""
        raise NotImplementedError

    def is_ready(self) -> bool:
        return self.pid_file.exists() and self.pid_file.stat().st_size > 0

    @property
    def pid(self) -> int:
        return int(self.pid_file.read_text().split()[0])

    @contextmanager
    def running(self, wrapper: Sequence[str | Path] = ()) -> Iterator["Server"]:
        """Starts the server as the arguments of `wrapper`, and stops it in good order."""
        require(is_free(self.port), f"{self.name}'s port {self.port} is in use")
        with (
            listening(self.backend_port) as self.backend,
            listening(free_port(65_536)) as self.stranger,
            (self.home / "log/console").open("w") as console,
        ):
            command = [*wrapper, *self.configure()]
            self.pid_file.unlink(missing_ok=True)
            self.hand_over()
            self.process = subprocess.Popen(
                [shutil.which(command[0]) or command[0], *command[1:]],
                cwd=self.home,
                env={**os.environ, "PATH": PATH, "HOME": str(self.home)},
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
            try:
                wait_until(lambda: self.is_ready() or self.process.poll() is not None, self.name)
                require(self.process.poll() is None, f"{self.name} did not start; see {self.home / 'log'}")
                yield self
                self.hang_up()
                os.kill(self.pid, self.stop_signal)
                self.process.wait(120)
            finally:
                if self.process.poll() is None:
                    with suppress(OSError):  # PHP-FPM leaves the process group.
                        os.kill(self.pid, signal.SIGINT)
                    os.killpg(self.process.pid, signal.SIGINT)
                    self.process.wait(120)

    def load(self, requests: int) -> None:
        mix = {**self.mix(), self.idle: 0.7, self.burst: 1}
        goal = self.requests + requests
        while self.requests < goal:
            self.random.choices(list(mix), list(mix.values()))[0]()

    def idle(self) -> None:
        time.sleep(self.random.uniform(0.2, 2.5))

    def burst(self) -> None:
        clients = self.random.randint(4, 16)
        with ThreadPoolExecutor(clients) as threads:
            list(threads.map(lambda _: self.browse(), range(clients * 4)))

    @contextmanager
    def client(self) -> Iterator[Any]:
        """A connection for one request."""
        try:
            connection = self.pool.pop()
        except IndexError:
            connection = self.connect()
        self.requests += 1
        yield connection
        if self.random.random() < self.keep_alive and len(self.pool) < 4:
            self.pool.insert(0, connection)
        else:
            connection.close()

    def hang_up(self) -> None:
        while self.pool:
            self.pool.pop().close()

    def rotate_logs(self) -> None:
        for log in self.home.glob("log/*.log"):
            log.replace(log.with_suffix(".log.1"))
            log.touch()
        self.hand_over("log")

    def vary(self, *choices: Choice) -> Choice:
        """A stand-in's recordings take these in turn."""
        return choices[self.variant % len(choices)]

    def put(self, path: str, content: str | bytes) -> Path:
        """Writes a file in the home ourselves, unseen by the tracer."""
        file = self.home / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    def files_in(self, folder: str) -> list[str]:
        """Their paths from the home."""
        files = (self.home / folder).rglob("*")
        return sorted(str(file.relative_to(self.home)) for file in files if file.is_file())

    def hand_over(self, path: str = "") -> None:
        if IS_ROOT:
            subprocess.run(["chown", "-R", "nobody:nogroup", self.home / path], check=True)
