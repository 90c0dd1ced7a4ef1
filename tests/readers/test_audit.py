import random

import pytest

from tracecrf import read_traces
from tracecrf.readers.streaming import StreamReader

EPOCH = 1_700_000_000


def record(time, serial, call, pid=50, arch="c000003e"):
    return (
        f"type=SYSCALL msg=audit({EPOCH + time:.3f}:{serial}): arch={arch} syscall={call} success=yes exit=0"
        f' ppid=1 pid={pid} comm="job"\n'
    )


def boot(time, serial):
    return f"type=SYSTEM_BOOT msg=audit({EPOCH + time:.3f}:{serial}): pid=9 uid=0\n"


@pytest.mark.parametrize("seed", range(3))
def test_ausearch_and_the_log_give_the_same_traces(seed, read, spell):
    chance = random.Random(seed)
    calls = [
        (
            serial / 10 - chance.choice([0] * 60 + [1, 80]),
            serial,
            chance.randrange(9),
            chance.choice([50] * 30 + [51]),
        )
        for serial in range(1000, 2200)
    ]
    as_returned, as_begun = ("".join(record(*call) for call in order) for order in (calls, sorted(calls)))
    assert sorted(spell(read(as_begun))) == sorted(spell(read(as_returned)))
    assert len(read(as_begun)) == 2


@pytest.mark.parametrize(
    ("lines", "lengths"),
    [
        pytest.param(
            [record(0, 900, 0), record(1, 901, 0), record(90, 30, 0)], [2, 1], id="the serials start afresh"
        ),
        pytest.param([record(0, 10, 0), boot(90, 20), record(95, 30, 0)], [1, 1], id="a boot is recorded"),
        pytest.param([record(0, 10, 0), boot(1, 20), record(2, 30, 0)], [2], id="a boot is recorded late"),
        pytest.param(
            [record(0, 10, 0), record(1, 12, 0), record(90, 11, 0)], [3], id="a call blocks for long"
        ),
        pytest.param(
            [record(0, 2**32 - 2, 0), record(1, 2**32 - 1, 0), record(90, 0, 0)], [3], id="the serials wrap"
        ),
    ],
)
def test_a_pid_is_not_joined_across_a_reboot(lines, lengths, engine, read, tmp_path):
    assert read("".join(lines)).lengths.tolist() == lengths
    if lengths != [3]:
        (tmp_path / "audit.log.1").write_text("".join(lines[:-1]))
        (tmp_path / "audit.log").write_text(lines[-1])
        assert read_traces(tmp_path / "audit.log*").lengths.tolist() == lengths


def test_blocked_threads_return_after_exit_group(engine, read, spell):
    lines = [record(0, 1, 0), record(4, 2, 231), record(1, 3, 202), record(4.004, 4, 232), record(9, 5, 59)]
    assert spell(read("".join(lines))) == ["50: read exit_group futex epoll_wait", "50: execve"]
    reader, ids = StreamReader("live"), []
    for line in lines[:-1]:
        ids += reader.feed(line.encode()).ids.tolist() + reader.flush().ids.tolist()
    assert (ids, reader.flush().ended.tolist()) == ([0] * 4, [0])


@pytest.mark.parametrize(
    ("raw", "interpreted", "name"),
    [
        ((61, "c00000b7"), ("getdents", "aarch64"), "getdents64"),
        ((78, "c000003e"), ("getdents", "x86_64"), "getdents"),
        ((134, "c000003e"), ("uselib", "x86_64"), "uselib"),
        ((283, "40000003"), ("sys_kexec_load", "i386"), "kexec_load"),
        ((102, "40000003"), ("socketcall(connect)", "i386"), "socketcall"),
        ((142, "40000028"), ("newselect", "armeb"), "_newselect"),
        ((291, "80000015"), ("fstatat64", "ppc64"), "newfstatat"),
    ],
)
def test_names_do_not_depend_on_ausearch_i(raw, interpreted, name, read):
    assert [read(record(0, 1, call, arch=arch))[0] for call, arch in (raw, interpreted)] == [[name], [name]]


@pytest.mark.parametrize(
    ("line", "is_loss"),
    [
        ("kauditd_printk_skb: 412 callbacks suppressed", True),
        ("audit: audit_lost=7 audit_rate_limit=0 audit_backlog_limit=64", True),
        ("audit: backlog limit exceeded", True),
        ("audit: kauditd hold queue overflow", True),
        ("auditd[9]: queue to plugins is full - dropping event", True),
        ("net_ratelimit: 5 callbacks suppressed", False),
        ("job[50]: segfault at 0 ip 0 sp 7ffd error 4 in libc.so(+0x10) pid=50 type=2", False),
    ],
)
@pytest.mark.parametrize("place", [0, 1])
def test_other_lines_of_the_kernel(line, is_loss, place, engine, read, losses):
    lines = [f"[  8.100000] audit: {record(0, 1, 0)}", f"[  8.300000] audit: {record(0, 2, 0)}"]
    lines.insert(place, f"[  8.200000] {line}\n")
    traces = read("".join(lines))
    assert (traces.lengths.tolist(), losses(traces)) == ([2], [(place + 1,)] * is_loss)


def test_the_first_record_may_be_far_down_a_system_log(read):
    assert (
        len(read("[  1.000000] pci 0000:00:01.0: ready\n" * 1500 + f"[  8.1] audit: {record(0, 1, 0)}")) == 1
    )
