"""nginx: a static site, uploads by WebDAV, and a cached proxy to a backend."""

import http.client
import os
import signal
import socket
from pathlib import Path

from benchmarks.harness import require

from servers import site
from servers.base import HOST, IS_ROOT, Mix, Server

# Two faults are deliberate. `/uploads` lacks its slash, so `/uploads../` is the home, and no more than
# that. And `/api/` lets the client pick the peer, from our two listeners.
CONFIG = """
{user}
daemon off;
worker_processes 2;
pid {home}/run/nginx.pid;
error_log {home}/log/error.log;
events {{}}
http {{
    include /etc/nginx/mime.types;
    access_log {home}/log/nginx.log;
    sendfile on;
    gzip on;
    client_body_temp_path {home}/tmp/body;
    proxy_temp_path {home}/tmp/proxy;
    fastcgi_temp_path {home}/tmp/fastcgi;
    uwsgi_temp_path {home}/tmp/uwsgi;
    scgi_temp_path {home}/tmp/scgi;
    proxy_cache_path {home}/data/cache levels=1:2 keys_zone=api:1m;
    proxy_cache_valid 5s;
    map $arg_peer $peer {{ default {backend}; other {stranger}; }}
    server {{
        listen {host}:{port};
        root {home}/www;
        error_page 404 /404.html;
        location /products/ {{ autoindex on; }}
        location /uploads {{ alias {home}/uploads/; dav_methods PUT DELETE; create_full_put_path on; }}
        location /api/ {{ proxy_pass http://{host}:$peer; }}
        location /api/catalogue/ {{ proxy_pass http://{host}:{backend}; proxy_cache api; }}
    }}
}}
"""


class Nginx(Server):
    name, stop_signal, keep_alive = "nginx", signal.SIGQUIT, 0.8

    def install(self) -> None:
        for page in ("index.html", "404.html", "favicon.ico", "robots.txt", "sitemap.xml"):
            self.put(f"www/{page}", site.content(self.random))
        site.publish(self.home / "www", self.random, 600)

    def configure(self) -> list[str | Path]:
        site.publish(self.home / "www", self.random, 10)
        self.files, self.uploads = site.ranked_files(self.home / "www", self.random), []
        self.month = site.upload_folder(self.home / "uploads")
        (self.home / "uploads").mkdir(exist_ok=True)
        ports = {"port": self.port, "backend": self.backend.port, "stranger": self.stranger.port}
        config = CONFIG.format(user="user nobody nogroup;" * IS_ROOT, home=self.home, host=HOST, **ports)
        return ["nginx", "-c", self.put("etc/nginx.conf", config)]

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(HOST, self.port, timeout=120)

    def ask(
        self, method: str, path: str, *expected: int, body: bytes | None = None, headers: dict | None = None
    ) -> bytes:
        with self.client() as connection:
            try:
                connection.request(method, f"/{path}", body, headers or {})
                response = connection.getresponse()
            except ConnectionError:  # A reload closes kept connections.
                connection.close()
                connection.request(method, f"/{path}", body, headers or {})
                response = connection.getresponse()
            require(response.status in expected, f"nginx answered {method} /{path} with {response.status}")
            return response.read()

    def mix(self) -> Mix:
        number = self.random.randrange
        return {
            self.browse: 640,
            lambda: self.ask("GET", self.page(), 304, headers={"If-None-Match": "*"}): 80,
            lambda: self.ask("GET", self.page(), 206, headers={"Range": "bytes=5-"}): 15,
            lambda: self.ask("HEAD", self.page(), 200): 20,
            lambda: self.ask("POST", self.page(), 405, body=b"a=1"): 3,
            lambda: self.visit(site.broken_link(self.random)): 40,
            lambda: self.visit(f"products/{self.random.choice(site.WORDS)}{'/' * number(2)}"): 15,
            lambda: self.ask("GET", f"api/stock/{number(500)}", 200): 70,
            lambda: self.ask("POST", "api/orders", 200, body=b"x" * number(2000)): 20,
            lambda: self.ask("GET", f"api/catalogue/{int(300 ** self.random.random())}", 200): 50,
            self.upload: 25,
            self.revisit_upload: 15,
            self.abort: 5,
            lambda: os.kill(self.pid, signal.SIGHUP): 0.6,
            self.rotate_logs: 0.6,
        }

    def page(self) -> str:
        return site.popular(self.random, self.files).removesuffix("index.html")

    def browse(self) -> None:
        encoding = self.random.choice(["gzip", "gzip", "identity"])
        self.ask("GET", self.page(), 200, headers={"Accept-Encoding": encoding})

    def visit(self, path: str) -> bool:
        """Whether the page exists."""
        return self.ask("GET", path, 200, 301, 404) != (self.home / "www/404.html").read_bytes()

    def upload(self, name: str = "", body: bytes = b"") -> Path:
        path = f"uploads/{self.month}/{name or site.media_name(self.random)}"
        self.ask("PUT", path, 201, 204, body=body or site.content(self.random))
        self.uploads.append(path)
        return self.home / path

    def revisit_upload(self) -> None:
        if self.uploads:
            method = self.random.choice(["GET", "GET", "DELETE"])
            self.ask(method, self.random.choice(self.uploads), 200, 204, 404)

    def abort(self) -> None:
        """Says nothing, stops within the headers or an upload, or does not wait for the answer."""
        get = f"GET /{self.page()} HTTP/1.1\r\nHost: a\r\n"
        put = f"PUT /uploads/{self.month}/a.jpg HTTP/1.1\r\nHost: a\r\nContent-Length: 90000\r\n\r\n"
        self.requests += 1
        with socket.create_connection((HOST, self.port)) as connection:
            connection.sendall(self.random.choice(["", get, get + "\r\n", put + "x" * 30_000]).encode())

    def rotate_logs(self) -> None:
        super().rotate_logs()
        os.kill(self.pid, signal.SIGUSR1)

    def read_file(self, path: str) -> bytes:
        return self.ask("GET", f"uploads../{path}", 200)

    def write_file(self, path: str, text: str) -> None:
        self.ask("PUT", f"uploads../{path}", 201, 204, body=text.encode())

    def remove_file(self, path: str) -> None:
        self.ask("DELETE", f"uploads../{path}", 204)

    def call_stranger(self) -> None:
        self.ask("GET", "api/stock/1?peer=other", 200)

    def append_file(self, path: str, text: str) -> None:
        self.write_file(path, self.read_file(path).decode() + text)

    def copy_out(self) -> bool:
        """Fetches every upload, every manual or the whole site, at their ordinary addresses."""
        return all(
            self.ask("GET", path.removeprefix("www/"), 200) == (self.home / path).read_bytes()
            for path in self.files_in(self.vary("uploads", "www/docs", "www"))
        )
