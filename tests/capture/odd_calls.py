"""Makes calls that Python has no function for. Usage: odd_calls.py STEP FOLDER"""

import ctypes
import mmap
import os
import socket
import struct
import sys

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


def privileged():
    page = mmap.mmap(-1, mmap.PAGESIZE)
    start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
    for protection in (mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_EXEC):
        libc.mprotect(start, mmap.PAGESIZE, protection)
    mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_EXEC)
    libc.ptrace(2, 0, None, None)
    os.memfd_create("empty")


os.chdir(sys.argv[2])
libc.open(b"/begin", 0)
globals()[sys.argv[1]]()
os._exit(0)
