"""What `watch` costs redis and nginx. The client, the server, the tracer and `watch` share the cores.

Untraced and traced runs take turns. A saturated run lasts until `watch` has caught up, so that no judging is
left out of it. The kernel's capture needs root.
"""

import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from servers.base import HOST, Server

from benchmarks.harness import TRACECRF, Row, require
from benchmarks.targets import cpu_seconds, entering, own_cgroup, tracing

ROUNDS, SATURATED_SECONDS, PACED_SECONDS = 3, 2, 1
NGINX = """
user nobody nogroup; daemon off; worker_processes auto;
pid {home}/run/nginx.pid; error_log stderr; events {{}}
http {{
    access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000;
    server {{ listen {host}:{port}; root {home}/www; }}
}}
"""


class Redis(Server):
    name, stop_signal = "redis", signal.SIGTERM
    request, ending = b"GET page\r\n", b"\r\n"

    def configure(self) -> list[str | Path]:
        return [
            "redis-server",
            "--bind",
            HOST,
            "--port",
            str(self.port),
            "--save",
            "",
            "--pidfile",
            self.pid_file,
        ]

    def saturate(self, seconds: float) -> int:
        """redis-benchmark cannot be given a time, so the server counts."""
        command = ["redis-benchmark", "-h", HOST, "-p", str(self.port), "-n", str(10**9), "GET", "page"]
        before = self._commands()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as client:
            time.sleep(seconds)
            client.kill()
        return self._commands() - before

    def _commands(self) -> int:
        report = subprocess.check_output(["redis-cli", "-h", HOST, "-p", str(self.port), "INFO", "stats"])
        return int(re.findall(rb"total_commands_processed:(\d+)", report)[0])


class Nginx(Server):
    name, stop_signal = "nginx", signal.SIGQUIT
    request, ending = b"GET /page.html HTTP/1.1\r\nHost: a\r\n\r\n", b"</html>"

    def configure(self) -> list[str | Path]:
        self.put("www/page.html", f"<html>{'x' * 600}</html>")
        return [
            "nginx",
            "-c",
            self.put("nginx.conf", NGINX.format(home=self.home, host=HOST, port=self.port)),
        ]

    def saturate(self, seconds: float) -> int:
        command = ["wrk", "-t1", "-c50", f"-d{seconds:.0f}s", f"http://{HOST}:{self.port}/page.html"]
        report = subprocess.check_output(command, text=True)
        require("Non-2xx" not in report, report)
        return int(re.findall(r"(\d+) requests in", report)[0])


def median_latency(server: Redis | Nginx, rate: float) -> float:
    """Of one client that keeps to a schedule."""
    latencies, begin = [], time.perf_counter()
    with socket.create_connection((HOST, server.port)) as connection:
        while (start := time.perf_counter()) < begin + PACED_SECONDS:
            connection.sendall(server.request)
            while not (reply := connection.recv(4096)).endswith(server.ending):
                require(reply, f"{server.name} hung up")
            latencies.append(time.perf_counter() - start)
            if (pause := begin + len(latencies) / rate - time.perf_counter()) > 0:
                time.sleep(pause)
    return median(latencies)


def caught_up_at(watch: subprocess.Popen) -> float:
    """When `watch` last worked, before it rested for a third of a second."""
    busy_at, used = time.perf_counter(), cpu_seconds(watch.pid)
    while time.perf_counter() < busy_at + 0.3:
        time.sleep(0.04)
        before, used = used, cpu_seconds(watch.pid)
        if used - before > 0.015:
            busy_at = time.perf_counter()
    return busy_at


def saturated(server: Redis | Nginx, watch: subprocess.Popen | None = None) -> dict[str, float]:
    """Seconds for each request: on the clock, and of CPU time."""
    trees = {"server": server.pid} | ({"watch": watch.pid} if watch else {})
    before, start = {name: cpu_seconds(pid) for name, pid in trees.items()}, time.perf_counter()
    requests = server.saturate(SATURATED_SECONDS)
    seconds = (caught_up_at(watch) if watch else time.perf_counter()) - start
    spent = {name: cpu_seconds(pid) - before[name] for name, pid in trees.items()}
    return {name: value / requests for name, value in {"clock": seconds, **spent}.items()}


def measure(server: Redis | Nginx, folder: Path, cgroup: Path) -> Iterator[Row]:
    target, learned, whole = ["--cgroup", cgroup], folder / "learned", folder / "whole"
    for arguments in (["learn", "--output", learned], ["record", "--output", folder / "recording"]):
        with tracing(*arguments, *target):
            server.saturate(1)
            median_latency(server, 2000)
    subprocess.run(
        [TRACECRF, "learn", folder / "recording", "--output", whole], check=True, capture_output=True
    )
    turns = [("untraced", []), ("as learn sets it up", [learned, *target]), ("every call", [whole, *target])]
    runs, rate = defaultdict(list), 0.1 / saturated(server)["clock"]
    for name, arguments in [
        *turns * ROUNDS,
        ("strace", [whole, "--capture", "strace", "-p", str(server.pid)]),
    ]:
        with tracing("watch", *arguments) if arguments else nullcontext() as watch:
            if watch:
                caught_up_at(watch)  # It loads its detector once tracing has begun.
            runs[name].append(saturated(server, watch) | {"latency": median_latency(server, rate)})
    medians = {
        name: {key: median(run[key] for run in done) for key in done[0]} for name, done in runs.items()
    }
    for name, found in medians.items():
        cpu = ", ".join(f"{key} {found[key] * 1e6:.1f} µs" for key in ("server", "watch") if key in found)
        share = medians["untraced"]["clock"] / found["clock"]
        note = f"{1 / found['clock']:,.0f} a second, {share:.0%} of untraced; CPU: {cpu}"
        yield Row(f"{server.name}, saturated, {name}: a request", found["clock"], note=note)
        note = f"{found['latency'] / medians['untraced']['latency'] - 1:+.0%} at {rate:,.0f} a second"
        yield Row(f"{server.name}, a tenth of full load, {name}: median latency", found["latency"], note=note)


def run(device: str) -> Iterator[Row]:
    for program in ("redis-server", "redis-benchmark", "nginx", "wrk", "bpftrace", "strace"):
        require(shutil.which(program), f"this suite needs {program}")
    for kind in (Redis, Nginx):
        with tempfile.TemporaryDirectory() as name, own_cgroup() as cgroup:
            (folder := Path(name)).chmod(0o711)
            server = kind(folder / "home")
            with server.running(entering(cgroup)):
                yield from measure(server, folder, cgroup)
