"""strace logs of made-up services, with paths."""

import string
from functools import cache

import numpy as np

from tracecrf import read_traces
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.training.fitting import Fitter

MISSING = "-1 ENOENT (No such file or directory)"


def opens(path, flags="O_RDONLY", result=3):
    return [
        f'openat(AT_FDCWD, "{path}", {flags}) = {result}',
        *["read(3, ..., 9) = 9", "close(3) = 0"] * (result == 3),
    ]


def writes(path):
    return opens(path, "O_WRONLY|O_CREAT, 0600")


def connects(host, port):
    return [
        f'connect(4, {{sa_family=AF_INET, sin_port=htons({port}), sin_addr=inet_addr("{host}")}}, 16) = 0'
    ]


def starts(program, *calls):
    """A list within the calls is a child."""
    return [f'execve("{program}", ["x"], 0x1 /* 1 var */) = 0', *opens("/lib/libc.so.6"), *calls]


def spawns(program, *calls):
    return [
        "pipe2([5, 6], 0) = 0",
        ["dup2(6, 1) = 1", *starts(program, *calls)],
        "wait4(-1, NULL, 0, NULL) = 1",
    ]


SHELL = spawns("/bin/sh", *spawns("/usr/bin/id", *opens("/etc/passwd")), *spawns("/bin/uname"))
DATE = spawns("/bin/sh", *spawns("/bin/date", *opens("/etc/localtime")))
INTRUSIONS = {
    "web started /bin/sh, which it never does": (SHELL, "Critical"),
    "web connected to 10.9.9.9:4444, which it never does": (connects("10.9.9.9", 4444), "Critical"),
    "web wrote /srv/www/uploads/1.php, which it never does": (writes("/srv/www/uploads/1.php"), "Error"),
    "web wrote /var/lib/store/temp-1.rdb, which it never does": (
        writes("/var/lib/store/temp-1.rdb"),
        "Error",
    ),
    "web read /etc/shadow, which it never does": (opens("/srv/www/../../etc/shadow"), "Warning"),
    "web tried to read /keys/own, which it never does": (
        opens("/keys/own", result="-1 EACCES (No)"),
        "Warning",
    ),
    "web called setuid, which it never does": (["setuid(0) = 0"], "Warning"),
    "web failed on one object after another, such as /srv/www/admin": (
        [call for page in range(60) for call in opens(f"/srv/www/admin{page}.php", result=MISSING)],
        "Warning",
    ),
}


def web_request(generator):
    kind, number = generator.integers(10), generator.integers(1000)
    temporary = "/tmp/php" + "".join(generator.choice(list(string.ascii_letters + string.digits), 6))
    work = {
        0: [*writes(temporary), f'rename("{temporary}", "/srv/www/uploads/{number}.jpg") = 0'],
        1: opens(f"/srv/www/gone{number}.html", result=MISSING),
        2: connects("10.0.0.5", 5432),
    }.get(kind, opens(f"/srv/www/page{number}.html"))
    return [
        "accept4(7, NULL, NULL, 0) = 4",
        "recvfrom(4, ..., 9, 0, NULL, NULL) = 9",
        *work,
        "writev(4, [], 1) = 9",
    ]


def store_request(generator):
    saving = writes(f"/var/lib/store/temp-{generator.integers(9999)}.rdb") if generator.random() < 0.1 else []
    return [
        "epoll_wait(5, [], 9, 9) = 1",
        "read(4, ..., 9) = 9",
        *saving,
        "fdatasync(3) = 0",
        "write(4, ..., 9) = 9",
    ]


SERVICES = {"web": web_request, "store": store_request}


def service_log(name, seed, *intrusions, requests=100):
    """Each intrusion comes after so many normal requests, as does the end."""
    generator, calls = np.random.default_rng(seed), starts(f"/usr/sbin/{name}", *opens(f"/etc/{name}.conf"))
    for intrusion in (*intrusions, []):
        calls += [call for _ in range(requests) for call in SERVICES[name](generator)] + intrusion
    lines, pids = [], iter(range(100, 10**6))

    def write(pid, own):
        for call in own:
            if isinstance(call, list):
                lines.append((pid, f"clone(child_stack=NULL, flags=SIGCHLD) = {(child := next(pids))}"))
                write(child, call)
            else:
                lines.append((pid, call))
        lines.append((pid, "+++ exited with 0 +++"))

    write(next(pids), calls)
    return "".join(f"{pid} {1.7e9 + at / 1000:.6f} {text}\n" for at, (pid, text) in enumerate(lines))


def read_logs(folder, *logs, arguments=True):
    paths = [folder / f"{abs(hash(log))}.strace" for log in logs]
    for path, log in zip(paths, logs, strict=True):
        path.write_text(log)
    return read_traces(*paths, arguments=arguments)


@cache
def normal_logs(*names):
    return tuple(service_log(name, seed, requests=300) for name in names for seed in range(2))


def fit_logs(folder, logs, model="crf", arguments=True, **options):
    traces = read_logs(folder, *logs, arguments=arguments)
    recordings = traces.source_ids.astype(np.int64)
    data = LabelledTraces(traces, np.zeros(len(traces), np.int8), recordings, recordings)
    return Fitter(data, model={"name": model}, ngram=6, **options).fit(np.arange(len(traces)))
