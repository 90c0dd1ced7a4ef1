"""Makes every kind of call that has an object, in its working directory. Each process's calls are fixed."""

# ruff: noqa: PTH102, PTH104, PTH211, PTH101

import ctypes
import mmap
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

SECRET = os.environ["SECRET"].encode()
PORT = int(sys.argv[1])
HOSTILE = b'a"\n1 1.0 execve("\\x\xff\x01\xe2\x80\xae) = 0\n1 1.0 +++ lost 5 events +++\n'
libc = ctypes.CDLL(None)


def attempt(call, *arguments, **options):
    with suppress(OSError):
        call(*arguments, **options)


def in_child(work):
    if not (child := os.fork()):
        work()
        os._exit(3)
    os.waitpid(child, 0)


def files():
    os.mkdir("folder")
    folder = os.open("folder", os.O_RDONLY | os.O_DIRECTORY)
    for name in [HOSTILE, *(b"n" * size for size in range(1, 18))]:
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT, dir_fd=folder))
    for size in (200, 1000, 4094, 4095, 4096, 9000):
        attempt(os.open, (b"/x" * size)[:size], os.O_RDONLY)
    for offset in range(9):
        libc.open(ctypes.byref(ctypes.create_string_buffer(SECRET[:offset] + b"odd\0" + SECRET), offset), 0)
    os.write(file := os.open("data", os.O_RDWR | os.O_CREAT), SECRET)
    os.pread(file, 100, 0)
    attempt(os.setxattr, "data", "user.note", SECRET)
    os.rename("n", "../renamed", src_dir_fd=os.dup(folder), dst_dir_fd=folder)
    os.rename("renamed", "again")
    os.link("again", "linked", dst_dir_fd=folder)
    os.symlink("again", "pointer")
    os.close(os.open("pointer", os.O_RDONLY))
    os.symlink("/etc", "a<b>")
    os.close(os.open("a<b>/passwd", os.O_RDONLY))
    os.chmod("again", 0o600)
    os.chmod(file, 0o600)
    os.utime("again")
    os.utime(file)
    os.truncate("again", 0)
    os.unlink("nn", dir_fd=os.dup2(folder, 77))
    attempt(os.rmdir, "folder")
    attempt(os.open, "", os.O_RDONLY)
    libc.open(None, 0)
    how = (ctypes.c_uint64 * 3)(os.O_WRONLY)
    libc.syscall(437, folder, b"nnn", how, ctypes.c_size_t(24))  # openat2
    libc.syscall(9999)
    # The path is not paged in when the call begins, and it ends where the mapping does.
    os.pwrite(file, b"./paged\0", mmap.PAGESIZE - 8)
    page = mmap.mmap(file, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    libc.open(ctypes.byref(ctypes.c_char.from_buffer(page), mmap.PAGESIZE - 6), 0)
    os.fchdir(folder)
    attempt(os.open, "inside", os.O_RDONLY)
    os.chdir("..")
    os.setuid(os.getuid())


def peers():
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.sendto(SECRET, ("127.0.0.1", PORT))
    udp.sendmsg([SECRET], [], 0, ("127.0.0.1", PORT))
    udp.connect(("127.0.0.1", PORT))
    udp.send(SECRET)
    udp.sendmsg([SECRET])
    with suppress(OSError):
        socket.socket(socket.AF_INET6, socket.SOCK_DGRAM).bind(("::1", 0))
    for name in ("socket", "s" * 107, f"\0tracecrf-{PORT}\n"):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(name)
            attempt(socket.socket(socket.AF_UNIX).connect, name)


def old_convention():
    """`open("/32-bit", O_RDONLY)` and `getpid()` through `int 0x80`."""
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE | 0x40, 7)  # MAP_32BIT
    start = ctypes.addressof(ctypes.c_char.from_buffer(page))
    code = b"\x53\xb8\5\0\0\0\xbb%s\x31\xc9\xcd\x80\xb8\x14\0\0\0\xcd\x80\x5b\xc3"
    page.write((code % (start + 64).to_bytes(4, "little")).ljust(64) + b"/32-bit\0")
    ctypes.CFUNCTYPE(None)(start)()


def run_in_thread():
    """One thread sleeps, and another takes the place of the leader."""
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.usleep, 60_000_000)
    threading.Thread(target=os.execv, args=["/bin/true", ["true"]]).start()
    time.sleep(60)


def daemonise():
    if not os.fork():
        os.setsid()
        time.sleep(0.2)
        os.execv("/bin/true", ["true", SECRET])


def hop():
    for turn in range(300):
        os.sched_setaffinity(0, [cpus[turn % len(cpus)]])
        attempt(os.open, f"/turn/{turn}", os.O_RDONLY)


cpus = sorted(os.sched_getaffinity(0))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # Under strace, even an ignored signal interrupts.
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.raise_signal(signal.SIGUSR1)
files()
peers()
hop()
attempt(os.execv, "/no/such/program", ["x", SECRET])
in_child(lambda: os.execve(os.open(os.path.realpath("/bin/true"), os.O_RDONLY), ["true", SECRET], {}))
in_child(lambda: os.kill(os.getpid(), signal.SIGKILL))
os.waitpid(os.posix_spawn("/bin/true", ["true", SECRET], os.environ), 0)
if os.uname().machine == "x86_64":
    in_child(old_convention)
in_child(daemonise)
if "threads" in sys.argv:
    run_in_thread()
