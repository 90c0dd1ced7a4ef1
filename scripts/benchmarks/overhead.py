"""What `watch -p` costs redis and nginx. The client, the server, the tracer and `watch` share the cores.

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
from pathlib import Path
from statistics import median

from servers.attaching import attached
from servers.base import HOST, Server
from servers.judging import train

from benchmarks.harness import TRACECRF, Row, require
from tracecrf.capture.tree import threads

ROUNDS, SATURATED_SECONDS, PACED_SECONDS = 5, 2, 1
MODES = {"every call": [], "only objects": ["--only-objects"]}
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


def cpu_seconds(pid: int) -> float:
    """Of a tree's running threads."""
    return sum(int(Path(f"/proc/{tid}/schedstat").read_text().split()[0]) for tid in threads(pid)) / 1e9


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


def detector_for(server: Redis | Nginx, folder: Path, options: list[str]) -> Path:
    folder.mkdir()
    with server.running([TRACECRF, "record", "-o", folder / "normal", "--capture", "kernel", *options, "--"]):
        server.saturate(1)
        median_latency(server, 2000)
    return train("crf", [folder / "normal"], folder / "run", reuse=False)


def measure(server: Redis | Nginx, folder: Path, detectors: dict[str, Path]) -> Iterator[Row]:
    turns = [("untraced", None, ""), *((mode, detector, "kernel") for mode, detector in detectors.items())]
    runs, rate = defaultdict(list), 0.1 / saturated(server)["clock"]
    for name, detector, capture in [*turns * ROUNDS, ("strace", detectors["every call"], "strace")]:
        if not detector:
            runs[name].append(saturated(server) | {"latency": median_latency(server, rate)})
            continue
        with attached(server, folder / "messages", "watch", detector, "--capture", capture) as watch:
            runs[name].append(saturated(server, watch) | {"latency": median_latency(server, rate)})
        require(
            watch.returncode in (0, 1), f"not every call was judged:\n{(folder / 'messages').read_text()}"
        )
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
        with tempfile.TemporaryDirectory() as name:
            (folder := Path(name)).chmod(0o711)
            server = kind(folder / "home")
            detectors = {mode: detector_for(server, folder / mode.split()[0], MODES[mode]) for mode in MODES}
            with server.running():
                yield from measure(server, folder, detectors)
