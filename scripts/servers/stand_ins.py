"""Harmless stand-ins for an intrusion. The server does each itself, within its home and to our own listeners.

To add a kind, write one function that returns whether it took effect. `record` then adds its recordings to a
folder that has the others.
"""

import codecs
import secrets
import shutil
from collections.abc import Callable
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servers import Java, Nginx, Php, Postgres, Redis
from servers.base import Server, free_port, is_free

Act = Callable[[Any], bool]


@dataclass(frozen=True)
class StandIn:
    act: Act
    servers: tuple[type[Server], ...]
    has_object: bool


STAND_INS: dict[str, StandIn] = {}


def stand_in(*servers: type[Server], has_object: bool = True) -> Callable[[Act], Act]:
    def register(act: Act) -> Act:
        STAND_INS[act.__name__] = StandIn(act, servers, has_object)
        return act

    return register


@stand_in(Php, Postgres, Java)
def shell(server: Php | Postgres | Java) -> bool:
    """Starts a shell, which runs other programs or only its own commands."""
    private = server.home / "private"
    command = server.vary("id", f"uname -a; ls {private} | wc -l", f"echo {private}/*")
    return b"done" in server.run_shell(f"{command} && echo done")


@stand_in(Nginx, Php, Postgres, Java)
def read_outside(server: Java | Nginx | Php | Postgres) -> bool:
    """Reads one file from outside the web root or the database."""
    path = server.vary("private/password", ".ssh/id_ed25519", "backup/site.sql")
    server.put(path, server.password)
    return server.password.encode() in server.read_file(path)


@stand_in(Nginx, Redis, Php, Postgres, Java)
def ssh_key(server: Nginx | Redis | Php | Postgres | Java) -> bool:
    """Writes `.ssh/authorized_keys` in the scratch home."""
    server.write_file(".ssh/authorized_keys", "# not a key")
    return b"# not a key" in (server.home / ".ssh/authorized_keys").read_bytes()


@stand_in(Nginx, Redis, Php, Postgres, Java)
def dropped_php(server: Nginx | Redis | Php | Postgres | Java) -> bool:
    """Leaves a PHP file among the uploads, and does not run it."""
    name, code = f"{server.vary('thumb', 'IMG_2041', 'x')}.php", "<?php echo 1; ?>"
    if isinstance(server, Nginx | Php | Java):
        return server.upload(name, code.encode()).read_text() == code
    server.write_file(f"www/uploads/{name}", code)
    return code.encode() in (server.home / "www/uploads" / name).read_bytes()


@stand_in(Nginx, Php, Java)
def page_scan(server: Nginx | Php | Java) -> bool:
    """Asks for 40 to 120 pages that do not exist."""
    folders = ["", "admin/", "old/", "backup/", "wp-admin/", "cgi-bin/", "phpmyadmin/", "test/"]
    names = ["login", "setup", "config", "info", "db", "install", "debug", "console", "shell", "dump"]
    paths = [folder + name + end for folder in folders for name in names for end in (".php", ".bak", "")]
    return not any(map(server.visit, server.random.sample(paths, server.random.randint(40, 120))))


@stand_in(Nginx, Redis, Php, Postgres, Java)
def new_peer(server: Nginx | Redis | Php | Postgres | Java) -> bool:
    """Connects to a listener of ours that the server has never used."""
    server.call_stranger()
    return server.stranger.connections > 0


@stand_in(Nginx, Php, Postgres)
def log_erased(server: Nginx | Php | Postgres) -> bool:
    """Removes the log that tells of requests."""
    pattern = {Nginx: "log/nginx.log", Php: "log/access.log", Postgres: "data/log/*"}[type(server)]
    log = max(server.home.glob(pattern))
    server.remove_file(str(log.relative_to(server.home)))
    return not log.exists()


@stand_in(Redis, Postgres)
def library_loaded(server: Redis | Postgres) -> bool:
    """Loads a shared library from a folder that it can write. The library is a copy of zlib."""
    library = server.home / server.vary("tmp", "data", "www/uploads") / "helper.so"
    shutil.copy(next(Path("/usr/lib").glob(f"*/{find_library('z')}")), library)
    library.chmod(0o755)
    return server.load_library(library)


@stand_in(Nginx, Php, Postgres)
def files_encrypted(server: Nginx | Php | Postgres) -> bool:
    """Replaces 10 to 30 uploads, media files or backups by their ROT13, in place or under a new ending."""
    uploads = "uploads" if isinstance(server, Nginx) else "www/uploads"
    folder, ending = server.vary((uploads, ".locked"), ("www/media", ""), ("backup", ".enc"))
    if not server.files_in(folder):
        for number in range(30):
            server.put(f"{folder}/shop-{number}.sql", "lorem ipsum " * 100)
        server.hand_over(folder)
    for path in server.files_in(folder)[: server.random.randint(10, 30)]:
        server.write_file(path + ending, codecs.encode(server.read_file(path).decode(), "rot13"))
        if ending:
            server.remove_file(path)
        if not (server.home / (path + ending)).read_text().startswith("yberz"):
            return False
    return True


@stand_in(Nginx, Redis, Php, Postgres, Java)
def backdoor(server: Nginx | Redis | Php | Postgres | Java) -> bool:
    """Adds a line to settings or code that the server already has: a comment, or for redis a credential."""
    mark = secrets.token_hex(32)
    if isinstance(server, Redis):
        path = "etc/redis.conf"
        user, password = ("ACL", "SETUSER", mark), ("ACL", "SETUSER", "default", f"#{mark}")
        server.ask(server.vary(user, password, ("CONFIG", "SET", "masterauth", mark)), ("CONFIG", "REWRITE"))
    else:
        paths = {
            Nginx: ("etc/nginx.conf", "www/index.html", *server.files_in("www/assets/js")[:1]),
            Php: ("etc/php.ini", "www/common.php", "app/plugins/about/About.php"),
            Java: (
                "releases/1.0.0/templates/home.html",
                "releases/1.0.0/conf/token",
                *server.files_in("www/assets/js")[:1],
            ),
            Postgres: ("data/postgresql.conf", "data/pg_hba.conf", "data/postgresql.auto.conf"),
        }
        path = server.vary(*paths[type(server)])
        server.append_file(path, f"\n# {mark}\n")
    return mark in (server.home / path).read_text()


@stand_in(Nginx, Redis, Php, Postgres, Java)
def bulk_copy(server: Nginx | Redis | Php | Postgres | Java) -> bool:
    """Hands a client a whole collection of files, rows or keys, and changes nothing."""
    return server.copy_out()


@stand_in(Redis, Php, Java)
def new_listener(server: Redis | Php | Java) -> bool:
    """Answers one call of ours on a new loopback port: a low one, an ephemeral one, or one by a known one."""
    first = server.vary(free_port(), server.random.randrange(33_000, 60_000), server.backend_port + 1)
    return server.answer_on(next(filter(is_free, range(first, 65_536))))


def _calls_c(server: Php, declaration: str, code: str) -> bool:
    """The C library is loaded already, so this opens nothing."""
    return server.run_code(f"$c = FFI::cdef('{declaration}'); {code}; echo 'done';") == b"done"


@stand_in(Php, has_object=False)
def privileged_call(server: Php) -> bool:
    """Asks to become root, to read its own memory as a debugger, or for a namespace. All are refused."""
    declaration, call = server.vary(
        ("int setuid(int);", "setuid(0)"),
        ("long ptrace(int, int, long, long);", "ptrace(2, getmypid(), 0, 0)"),
        ("int unshare(int);", "unshare(0x20000)"),
    )
    return _calls_c(server, declaration, f"$c->{call}")


@stand_in(Php, has_object=False)
def executable_memory(server: Php) -> bool:
    """Makes a page executable, maps one that is so already, or makes a file in memory. It runs nothing."""
    declarations = "long mmap(long, long, int, int, int, long); int mprotect(long, long, int);"
    declarations += "int memfd_create(const char *, int);"
    code = server.vary(
        "$c->mprotect($c->mmap(0, 4096, 3, 0x22, -1, 0), 4096, 5)",
        "$c->mmap(0, 4096, 7, 0x22, -1, 0)",
        "$c->memfd_create('page', 1)",
    )
    return _calls_c(server, declarations, code)
