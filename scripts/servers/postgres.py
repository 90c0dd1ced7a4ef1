"""PostgreSQL: a shop's orders, reports and upkeep."""

import os
import signal
import socket
import struct
import subprocess
from pathlib import Path
from typing import BinaryIO

from benchmarks.harness import require

from servers.base import HOST, UNPRIVILEGED, Mix, Server, wait_until

# Memory, log segments and intervals are small, so that a short run spills, recycles and vacuums.
CONFIG = """
listen_addresses = '{host}'
port = {port}
unix_socket_directories = ''
dynamic_shared_memory_type = mmap
shared_buffers = 4MB
work_mem = 256kB
max_wal_size = 8MB
min_wal_size = 2MB
autovacuum_naptime = 5s
logging_collector = on
log_min_duration_statement = 100ms
"""
# The application is a superuser, which is the deliberate fault.
SCHEMA = """
set password_encryption = md5; alter role shop password '{password}'
create extension dblink; create extension adminpack
create table products as select n as id, md5(n::text) as name, 100 as stock from generate_series(1, 2000) n
alter table products add primary key (id)
create table orders (id serial primary key, product int references products, note text)
insert into orders (product, note) select 1 + n % 2000, md5(n::text) from generate_series(1, 6000) n
create index on orders (product)
"""


def send(stream: BinaryIO, kind: bytes, body: bytes) -> None:
    stream.write(kind + struct.pack("!I", len(body) + 4) + body)
    stream.flush()


def receive(stream: BinaryIO) -> tuple[list[bytes], bytes]:
    """Up to the next prompt: the rows, each past its first column's length, and the error."""
    rows, error = [], b""
    while True:
        header = stream.read(5)
        require(header, f"PostgreSQL hung up: {error!r}")
        kind, size = struct.unpack("!cI", header)
        body = stream.read(size - 4)
        if kind == b"Z":
            return rows, error
        if kind == b"D":
            rows.append(body[6:])
        elif kind == b"E":
            error = body


class Postgres(Server):
    name, stop_signal, keep_alive = "postgres", signal.SIGINT, 0.99

    @property
    def programs(self) -> Path:
        return max(Path("/usr/lib/postgresql").glob("*/bin"))

    def install(self) -> None:
        data = ["-D", self.home / "data"]
        options = ["-U", "shop", "--no-sync", "--wal-segsize=1", "--locale=C.UTF-8"]
        for program, *arguments in ("initdb", *data, *options), ("postgres", "--single", *data, "postgres"):
            subprocess.run(
                [*UNPRIVILEGED, self.programs / program, *arguments],
                input=SCHEMA.format(password=self.password).encode(),
                cwd=self.home,
                capture_output=True,
                check=True,
            )
        self.put("data/pg_hba.conf", f"host all shop {HOST}/32 password\n")

    def configure(self) -> list[str | Path]:
        self.pid_file = self.home / "data/postmaster.pid"
        self.put("data/postgresql.conf", CONFIG.format(host=HOST, port=self.port))
        return [*UNPRIVILEGED, self.programs / "postgres", "-D", self.home / "data"]

    def is_ready(self) -> bool:
        return super().is_ready() and self.pid_file.read_text().split()[-1] == "ready"

    def connect(self) -> BinaryIO:
        with socket.create_connection((HOST, self.port), timeout=120) as connection:
            stream = connection.makefile("rwb")
        send(stream, b"", b"\0\3\0\0user\0shop\0database\0postgres\0\0")
        stream.read(9)
        send(stream, b"p", self.password.encode() + b"\0")
        receive(stream)
        return stream

    def ask(self, query: str, may_fail: bool = False) -> bytes:
        with self.client() as stream:
            send(stream, b"Q", query.encode() + b"\0")
            rows, error = receive(stream)
        require(may_fail or not error, f"{query} failed: {error!r}")
        return b"\n".join(rows)

    def mix(self) -> Mix:
        ask, product, number = self.ask, self.product, self.random.randrange
        return {
            self.browse: 520,
            lambda: ask(f"select * from orders where product = {product()} order by id desc limit 20"): 170,
            self.order: 170,
            lambda: ask(f"update products set stock = stock + 5 where id = {product()}"): 60,
            lambda: ask(f"delete from orders where id = {number(8000)}"): 40,
            lambda: ask(f"insert into products values ({product()})", may_fail=True): 5,
            lambda: ask("select count(*) from pg_stat_activity"): 5,
            lambda: ask("select pg_database_size('postgres')"): 0.5,
            lambda: ask("select id from orders order by left(note, 40), id offset 5000 limit 5"): 4,
            lambda: ask(f"copy (select * from orders where product < {number(200)}) to stdout"): 2,
            lambda: ask(
                f"create temp table basket on commit drop as select * from products limit {number(300)};"
                "select sum(stock) from basket"
            ): 6,
            lambda: ask(
                "set local parallel_setup_cost = 0; set local min_parallel_table_scan_size = 0;"
                "select sum(length(note)) from orders"
            ): 0.7,
            self.report: 2,
            self.abort: 2,
            lambda: ask(
                self.random.choice(["vacuum orders", "vacuum analyze products", "analyze orders"])
            ): 1,
            lambda: ask(self.random.choice(["vacuum full products", "reindex table products"])): 0.3,
            lambda: ask("checkpoint"): 0.7,
            lambda: os.kill(self.pid, signal.SIGHUP): 0.6,
            lambda: ask("select pg_rotate_logfile()"): 0.6,
        }

    def product(self) -> int:
        return int(2000 ** self.random.random())

    def browse(self) -> None:
        self.ask(f"select * from products where id = {self.product()}")

    def order(self) -> None:
        product, size = self.product(), int(self.random.lognormvariate(0, 2))
        note = f"(select string_agg(md5(n::text), '') from generate_series(0, {min(size, 500)}) n)"
        self.ask(
            f"begin; insert into orders (product, note) values ({product}, {note});"
            f"update products set stock = stock - 1 where id = {product}; commit"
        )

    def report(self) -> None:
        table = f"report_{self.random.randrange(20)}"
        self.ask(
            f"drop table if exists {table}; create table {table} as "
            f"select product, count(*) from orders group by 1; create index on {table} (product)"
        )

    def abort(self) -> None:
        """Leaves before logging in, within a transaction, or before a long answer."""
        self.requests += 1
        if query := self.random.choice([b"", b"begin; select 1", b"select * from orders"]):
            with self.connect() as stream:
                send(stream, b"Q", query + b"\0")
        else:
            socket.create_connection((HOST, self.port)).close()

    def read_file(self, path: str) -> bytes:
        return self.ask(f"select pg_read_file('{self.home / path}')")

    def write_file(self, path: str, text: str) -> None:
        self.ask(f"copy (select $${text}$$) to '{self.home / path}'")

    def remove_file(self, path: str) -> None:
        self.ask(f"select pg_file_unlink('{self.home / path}')")

    def append_file(self, path: str, text: str) -> None:
        self.ask(f"select pg_file_write('{self.home / path}', $${text}$$, true)")

    def copy_out(self) -> bool:
        """Takes every order: at once, page by page, or in the database's own files."""
        pages = [f"select note from orders order by id limit 200 offset {n}" for n in range(0, 20_000, 200)]
        files = (
            "select encode(pg_read_binary_file(folder || name, 0, 1e8::int, true), 'escape') from "
            "concat('base/', (select oid from pg_database where datname = 'postgres'), '/') folder, "
            "pg_ls_dir(folder) name"
        )
        queries = self.vary(["select note from orders"], pages, [files])
        return len(b"".join(map(self.ask, queries))) > 32 * int(self.ask("select count(*) from orders"))

    def run_shell(self, command: str) -> bytes:
        return self.ask(
            f"create temp table output (line text) on commit drop; copy output from program '{command}';"
            "select * from output"
        )

    def call_stranger(self) -> None:
        peer = f"hostaddr={HOST} port={self.stranger.port} gssencmode=disable"
        self.ask(f"select dblink_connect('{peer}')", may_fail=True)

    def load_library(self, library: Path) -> bool:
        """It is mapped and its constructors run, before PostgreSQL finds that it is no module."""
        self.ask(f"load '{library}'", may_fail=True)
        message = f'incompatible library "{library}": missing magic block'
        wait_until(lambda: any(message in log.read_text() for log in self.home.glob("data/log/*")), message)
        return True
