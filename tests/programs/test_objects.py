"""How far the objects seen in training generalise."""

import string

import numpy as np
import pytest

from tracecrf.programs.objects import ObjectMatcher, learn_objects
from tracecrf.traces import Object


def matcher(*recordings):
    uses = {}
    for number, recording in enumerate(recordings):
        for text in recording:
            uses.setdefault(Object(*text.split()), set()).add(number)
    known = ObjectMatcher(7, frozenset(learn_objects(7, uses)))
    return lambda text: known.is_familiar((0, 1), Object(*text.split()))


SITE = [f"read /srv/app/www/{name}/a.jpg" for name in ("news", "shop", "team", "blog", "help")]
ETC = [f"read /etc/{name}" for name in ("passwd", "group", "hosts", "fstab", "a.conf", "b.cache", "c.ini")]


@pytest.mark.parametrize(
    ("seen", "familiar", "strange"),
    [
        (
            ["read /www/a.html"],
            ["read /www/b.HTML"],
            ["read /www/x/a.html", "write /www/a.html", "read /www/.env"],
        ),
        (
            ["write /up/1.jpg"],
            ["write /up/cat.jpg", "read /up/2.jpg"],
            ["write /up/1.php", "write /up/1.jpg.php"],
        ),
        (["write /log/a.log"], ["write /log/a.log.1", "write /log/a.log-20270101"], ["remove /log/a.log"]),
        (
            ["write /u/a.jpg", "write /u/a.png", "write /u/a.pdf"],
            ["write /u/a.mp4"],
            ["write /u/a.php", "write /u/a.enc"],
        ),
        (["write /c/a.js", "remove /c/b.css"], ["remove /c/a.js"], ["remove /c/a.db", "change /c/a.js"]),
        (["read /proc/12/stat"], ["read /proc/987/stat"], ["read /proc/12/mem", "read /proc/12/environ"]),
        (["write /tmp/phpA8x3Kq"], ["write /tmp/phpabcdef"], ["write /tmp/shell.php", "write /tmp/.x"]),
        (["write /d/x.conf.Ab3dE9"], ["write /d/x.conf.1u90wW"], ["write /d/x.conf"]),
        (["write /wal/00000001000000000000000A"], ["write /wal/0000000100000000000000FF"], ["write /wal/x"]),
        (
            ["write /c/3f/a.o", "write /c/ab/a.o", "write /c/07/a.o"],
            ["write /c/ee/b.o"],
            ["write /c/bin/a.o"],
        ),
        (
            ETC,
            ["read /etc/z.conf"],
            ["read /etc/shadow", "read /etc/issue", "read /etc/krb5.keytab", "read /etc/a.key"],
        ),
        (SITE, ["read /srv/app/www/jobs/b.gif", "read /srv/app/www/news"], ["read /srv/app/private/b.jpg"]),
        (SITE, [], ["read /srv/app/www/jobs/key.pem", "read /srv/app/www/.git/a.jpg"]),
        (["run /bin/date"], ["run /usr/bin/date"], ["run /bin/id", "run /tmp/date", "run /bin/dash"]),
        (
            ["write temp-1.rdb", "read a/job.sh"],
            ["write /db/temp-2.rdb", "read /x/a/job.sh"],
            ["write /db/key", "write /x/.ssh/temp-2.rdb", "read /x/b/job.sh"],
        ),
        (
            ["write /db/temp-1.rdb"],
            ["write temp-2.rdb", "write ../db/temp-2.rdb"],
            ["write www/temp-2.rdb", "write a.rdb"],
        ),
        (["run /usr/bin/md5sum"], [], ["run /usr/bin/whoami"]),
        (
            ["rename /d/a.db /d/t.tmp"],
            ["rename /d/b.db /d/u.tmp"],
            ["rename /d/a.db /d/b.db", "rename /e/a.db /d/t.tmp"],
        ),
        (
            ["connect 10.0.0.5:5432"],
            [],
            ["connect 10.0.0.6:5432", "connect 10.0.0.5:22", "bind 10.0.0.5:5432"],
        ),
        (
            [f"connect 10.0.0.{host}:80" for host in (1, 2, 3)],
            ["connect 10.0.0.9:80"],
            ["connect 10.0.1.9:80"],
        ),
        (
            [f"connect {host}.1.1.1:443" for host in range(1, 9)],
            ["connect [::2]:443"],
            ["connect 1.1.1.1:4444"],
        ),
        (["bind 127.0.0.1:0"], ["bind 127.0.0.1:45000"], ["bind 0.0.0.0:45000", "bind 127.0.0.1:4444"]),
        (["connect [::1]:40000", "connect [::1]:41000"], [], ["connect [::1]:42000"]),
        (["connect /run/a.sock"], [], ["connect /run/docker.sock", "connect @a"]),
    ],
)
def test_what_generalises_and_what_does_not(seen, familiar, strange):
    is_familiar = matcher(seen)
    assert [text for text in seen + familiar + strange if not is_familiar(text)] == strange


def test_an_ephemeral_port_is_any_only_if_it_changes_between_recordings():
    assert matcher(["connect 127.0.0.1:40001"], ["connect 127.0.0.1:50002"])("connect 127.0.0.1:45000")
    assert not matcher(["connect 127.0.0.1:40001"], ["connect 127.0.0.1:40001"])("connect 127.0.0.1:45000")


@pytest.mark.parametrize(
    ("template", "alphabet", "length"),
    [
        ("/tmp/php{}", string.ascii_letters + string.digits, 6),
        ("/tmp/tmp{}/out.txt", string.ascii_lowercase + string.digits + "_", 8),
        ("/var/lib/php/sess_{}", string.ascii_lowercase + string.digits, 26),
        ("/data/.state.json.{}", string.ascii_letters + string.digits, 6),
        ("/backups/db-20270101-{}/dump.sql", string.ascii_letters + string.digits, 10),
        ("/jobs/{0}{0}-{0}-{0}-{0}-{0}{0}{0}/out", "0123456789abcdef", 4),
        ("/spool/job-{}", string.ascii_lowercase, 8),
    ],
)
def test_three_temporary_names_cover_all_others(template, alphabet, length):
    generator = np.random.default_rng(0)
    for _ in range(20):
        names = [
            "write " + template.format("".join(generator.choice(list(alphabet), length))) for _ in range(50)
        ]
        assert all(map(matcher(names[:3]), names))


def test_whatever_was_seen_is_familiar():
    generator = np.random.default_rng(0)
    parts = [
        "a",
        "b1",
        "3f",
        "ab",
        ".x",
        "tmpab12cd34",
        "x.y",
        "",
        "..",
        "7",
        "é\udcff",
        "Qx7Zp2",
        "a.b.1",
        "*",
        "~",
    ]
    parts += [f"name{letter}" for letter in string.ascii_lowercase]
    for _ in range(200):
        recordings = [
            [
                generator.choice(["read x", "write /", "run /", "bind @"])
                + "/".join(generator.choice(parts, depth))
                for depth in generator.integers(1, 4, 30)
            ]
            for _ in range(2)
        ]
        assert all(map(matcher(*recordings), recordings[0] + recordings[1]))
    assert matcher([deep := "read " + "/a" * 2000])(deep)
