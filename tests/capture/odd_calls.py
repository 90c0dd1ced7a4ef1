"""Makes calls that Python has no function for. Usage: odd_calls.py STEP FOLDER"""

import ctypes
import mmap
import os
import socket
import struct
import sys
from pathlib import Path

libc = ctypes.CDLL(None)
AT_FDCWD = -100


def ring():
    """An open, a connect and a rename, submitted together."""
    parameters = ctypes.create_string_buffer(120)
    if (descriptor := libc.syscall(425, 4, parameters)) < 0:
        return
    _, tail, _, _, _, _, array = struct.unpack_from("7I", parameters, 40)
    queue, requests = mmap.mmap(descriptor, array + 16), mmap.mmap(descriptor, 256, offset=0x10000000)
    texts = [ctypes.create_string_buffer(text) for text in (b"created", b"\1\0socket", b"old", b"new")]
    created, address, old, new = map(ctypes.addressof, texts)
    peer = socket.socket(socket.AF_UNIX)
    for at, fields in enumerate(
        [
            (18, AT_FDCWD, 0, created, 0o600, os.O_WRONLY | os.O_CREAT),
            (16, peer.fileno(), 9, address, 0, 0),
            (35, AT_FDCWD, new, old, AT_FDCWD, 0),
        ]
    ):
        struct.pack_into("BxxxiQQii", requests, 64 * (2 - at), *fields)
        struct.pack_into("I", queue, array + 4 * at, 2 - at)
    struct.pack_into("I", queue, tail, 3)
    libc.syscall(426, descriptor, 3, 3, 1, None, ctypes.c_size_t(0))


def messages():
    """Three datagrams in one call, of which the last goes to another port."""
    sender, *peers = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(3))
    for peer in peers:
        peer.bind(("127.0.0.1", 0))
    ports = [peer.getsockname()[1] for peer in (peers[0], *peers)]
    names = [ctypes.create_string_buffer(b"\2\0" + port.to_bytes(2) + b"\x7f\0\0\1", 16) for port in ports]
    data = ctypes.create_string_buffer(b"hunter2")
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(data), 7)
    headers = [
        struct.pack("QQQQ32x", ctypes.addressof(name), 16, ctypes.addressof(vector), 1) for name in names
    ]
    libc.sendmmsg(sender.fileno(), b"".join(headers), 3, 0)
    libc.open(b"/%d/%d" % tuple(ports[1:]), 0)


def privileged():
    page = mmap.mmap(-1, mmap.PAGESIZE)
    start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
    for protection in (mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_EXEC):
        libc.mprotect(start, mmap.PAGESIZE, protection)
    mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_EXEC)
    libc.ptrace(2, 0, None, None)
    os.memfd_create("empty")


def repeats():
    """More files than the probes remember, and one that is reached in several ways or replaced."""
    for turn in range(1000):
        name = f"file{turn % 300}"
        for path, flags in [(name, os.O_CREAT), ("one", os.O_CREAT), ("one", os.O_WRONLY), ("./one", 0)]:
            os.close(os.open(path, flags))
        Path("link").symlink_to(name if turn % 7 else "one")
        os.close(os.open("link", 0))
        Path("link").unlink()


os.chdir(sys.argv[2])
libc.open(b"/begin", 0)
globals()[sys.argv[1]]()
os._exit(0)
