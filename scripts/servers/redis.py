"""redis: a cache, queues, counters and streams, saved as snapshots and as an append-only file."""

import signal
import socket
from pathlib import Path
from typing import Any, BinaryIO

from benchmarks.harness import require

from servers.base import HOST, UNPRIVILEGED, Mix, Server, wait_until

# The last two lines are deliberate: they allow what every version before 7 allowed.
CONFIG = """
bind {host}
port {port}
requirepass {password}
pidfile {home}/run/redis.pid
logfile {home}/log/redis.log
dir {home}/data
save 20 1000
appendonly yes
maxmemory 4mb
maxmemory-policy allkeys-lru
enable-protected-configs local
enable-module-command local
"""


def send(stream: BinaryIO, *commands: tuple) -> None:
    for command in commands:
        words = [str(word).encode() for word in command]
        stream.write(b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words))
    stream.flush()


def receive(stream: BinaryIO) -> Any:
    line = stream.readline()
    require(line, "redis hung up")
    if line.startswith(b"*"):
        return [receive(stream) for _ in range(int(line[1:]))]
    if line.startswith(b"$"):
        return stream.read(int(line[1:]) + 2)[:-2] if int(line[1:]) >= 0 else b""
    return line.strip()


class Redis(Server):
    name, stop_signal, keep_alive = "redis", signal.SIGTERM, 0.97

    def configure(self) -> list[str | Path]:
        config = CONFIG.format(home=self.home, host=HOST, port=self.port, password=self.password)
        return [*UNPRIVILEGED, "redis-server", self.put("etc/redis.conf", config)]

    def is_ready(self) -> bool:
        return super().is_ready() and self.ask(("PING",)) == [b"+PONG"]

    def connect(self) -> BinaryIO:
        with socket.create_connection((HOST, self.port), timeout=120) as connection:
            stream = connection.makefile("rwb")
        send(stream, ("AUTH", self.password))
        require(receive(stream) == b"+OK", "redis refused the password")
        return stream

    def ask(self, *commands: tuple) -> list:
        """A pipeline counts as one request."""
        with self.client() as stream:
            send(stream, *commands)
            return [receive(stream) for _ in commands]

    def mix(self) -> Mix:
        key, ask, number = self.key, self.ask, self.random.randrange
        return {
            self.browse: 400,
            lambda: ask(("SET", key("page"), self.value(), "EX", number(1, 600))): 170,
            lambda: ask(("HSET", key("user"), f"field{number(9)}", number(10**6))): 60,
            lambda: ask(("HGETALL", key("user"))): 70,
            lambda: ask(("LPUSH", "jobs", self.value()), ("LTRIM", "jobs", 0, 200)): 40,
            lambda: ask(("BRPOP", "jobs", 0.01)): 35,
            lambda: ask(("SADD", key("tags"), number(50)), ("SMEMBERS", key("tags"))): 30,
            lambda: ask(("ZINCRBY", "scores", 1, key("user")), ("ZREVRANGE", "scores", 0, 20)): 40,
            lambda: ask(("XADD", "events", "MAXLEN", 500, "*", "page", key("page"))): 30,
            lambda: ask(("MULTI",), ("INCR", hits := key("hits")), ("EXPIRE", hits, 60), ("EXEC",)): 40,
            lambda: ask(*(("GET", key("page")) for _ in range(number(2, 60)))): 20,
            lambda: ask(("EVAL", "return redis.call('incr', KEYS[1])", 1, key("hits"))): 15,
            lambda: ask(("PUBLISH", "news", self.value())): 10,
            lambda: ask(("UNLINK", key("page"), key("tags"))): 20,
            lambda: ask(("SCAN", 0, "COUNT", 200)): 5,
            lambda: ask(("INCR", "jobs")): 2,
            lambda: ask(("INFO",)): 5,
            self.abort: 4,
            lambda: ask(("BGSAVE", "SCHEDULE")): 0.8,
            lambda: ask(("BGREWRITEAOF",)): 0.6,
            lambda: ask(("SAVE",)): 0.3,
            lambda: ask(("CONFIG", "SET", "timeout", number(600, 900)), ("CONFIG", "REWRITE")): 0.4,
            self.rotate_logs: 0.6,
        }

    def key(self, kind: str) -> str:
        return f"{kind}:{int(2000 ** self.random.random())}"

    def value(self) -> str:
        return "v" * min(int(self.random.lognormvariate(5.5, 2)), 200_000)

    def browse(self) -> None:
        self.ask(("GET", self.key("page")))

    def abort(self) -> None:
        """Leaves within a command, while blocked, or before the answer."""
        self.requests += 1
        with self.connect() as stream:
            stream.write(
                self.random.choice([b"*2\r\n$3\r\nGE", b"BLPOP none 0\r\n", b"LRANGE jobs 0 -1\r\n"])
            )

    def write_file(self, path: str, text: str) -> None:
        """Saves a snapshot there, and puts the settings back."""
        file = self.home / path
        commands = [
            ("SET", "note", text),
            ("CONFIG", "SET", "dir", file.parent, "dbfilename", file.name),
            ("SAVE",),
            ("CONFIG", "SET", "dir", self.home / "data", "dbfilename", "dump.rdb"),
        ]
        wait_until(lambda: self.ask(*commands) == [b"+OK"] * 4, "redis to save")

    def call_stranger(self) -> None:
        self.ask(("SET", "note", "x"), ("MIGRATE", HOST, self.stranger.port, "note", 0, 5000, "COPY"))

    def copy_out(self) -> bool:
        """Takes every key: in one pipeline, in batches, or as a replica does."""
        batch = self.vary(100_000, 50, None)
        if batch is None:
            self.requests += 1
            with self.connect() as stream:
                send(stream, ("SYNC",))
                size = next(line for line in stream if line.strip())
                return stream.read(int(size[1:])).startswith(b"REDIS")
        dumps = [("DUMP", key.decode()) for key in self.ask(("KEYS", "*"))[0]]
        copies = [copy for n in range(0, len(dumps), batch) for copy in self.ask(*dumps[n : n + batch])]
        return sum(map(bool, copies)) > len(dumps) / 2  # Some expire meanwhile.

    def answer_on(self, port: int) -> bool:
        """Moves there for one caller, and back."""
        home_port = self.port
        require(self.ask(("CONFIG", "SET", "port", port)) == [b"+OK"], f"redis could not listen on {port}")
        self.hang_up()
        self.port = port
        answers = self.ask(("PING",), ("CONFIG", "SET", "port", home_port))
        self.port = home_port
        return answers == [b"+PONG", b"+OK"]

    def load_library(self, library: Path) -> bool:
        """It is mapped and its constructors run, before redis finds that it is no module."""
        self.ask(("MODULE", "LOAD", library))
        return f"{library} does not export RedisModule_OnLoad" in self.log.read_text()
