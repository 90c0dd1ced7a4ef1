"""How far the objects seen in training generalise."""

import string

import numpy as np
import pytest

from tracecrf.rules.judge import Judge
from tracecrf.rules.learning import Learning
from tracecrf.traces import Object, Process, Source, Traces, offsets_of


def traces_of(recordings, one_file=False):
    """Each recording is one process, with a call for each object, such as `read /etc/hosts`."""
    table = [Object("", ""), *(Object(*text.split(" ")) for recording in recordings for text in recording)]
    count = 1 if one_file else len(recordings)
    return Traces(
        np.zeros(len(table) - 1, np.uint16),
        offsets_of([len(recording) for recording in recordings]),
        ("openat",),
        tuple(Source(f"log{number}", "strace", has_objects=True) for number in range(count)),
        np.arange(len(recordings), dtype=np.int32) % count,
        ["1"] * len(recordings),
        objects=np.arange(1, len(table), dtype=np.uint32),
        object_table=table,
        # Refused, so that the process stays the same program.
        errors=np.array([item.action == "run" for item in table[1:]], np.uint16),
        error_names=("", "EAGAIN"),
        process_table=[Process("1", "/usr/sbin/web")] * len(recordings),
    )


def unfamiliar(recordings, texts, salt=0):
    learning = Learning(salt=salt)
    learning.add(traces_of(recordings))
    seen = Judge(learning.profile()[0]).advance(
        traces_of([[text] for text in texts]), list(range(len(texts)))
    )
    found = {
        int(at) for evidence in seen.evidence if evidence.rule == "new_object" for at in evidence.positions
    }
    return [
        text + "?" * (at in seen.unjudged)
        for at, text in enumerate(texts)
        if at in found | seen.unjudged.keys()
    ]


def always(*texts):
    return [list(texts)] * 3


def one_each(*texts):
    return [[text] for text in texts]


ETC = ["passwd", "group", "hosts", "shells", "fstab", "a.conf", "b.conf", "c.conf", "profile"]
CASES = {
    "one file admits no other": (
        always("read /c/app.json"),
        [],
        ["read /c/credentials.json", "write /c/app.json"],
    ),
    "nor do many that stay the same": (
        always(*(f"read /c/{x}.json" for x in "abcdef")),
        [],
        ["read /c/z.json"],
    ),
    "new pages keep coming": (
        one_each("read /www/a.html", "read /www/b.html", "read /www/c.html"),
        ["read /www/z.HTML", "read /www"],
        ["read /www/x/a.html", "write /www/a.html", "read /www/.a.html", "read /www/a.key", "read /www/key"],
    ),
    "/etc stays closed": (
        one_each(*(f"read /etc/{x}" for x in ETC)),
        [],
        ["read /etc/shadow", "read /etc/z.conf"],
    ),
    "uploads": (
        one_each("write /u/a.jpg", "write /u/b.png", "write /u/c.pdf"),
        ["write /u/z.mp4", "read /u/z.jpg"],
        ["write /u/a.php", "write /u/a.jpg.enc", "remove /u/a.jpg"],
    ),
    "one temporary name": ([["write /tmp/phpA8x3Kq"]], [], ["write /tmp/phpabcdef", "write /tmp/localtime"]),
    "a file about to be replaced": (
        [["write /d/x.conf.Ab3dE9", "rename /d/x.conf /d/x.conf.Ab3dE9"]],
        ["write /d/x.conf.zxdeqw"],
        ["write /d/y.conf.Ab3dE9"],
    ),
    "numbers": (always("read /proc/12/stat"), ["read /proc/987/stat"], ["read /proc/12/environ"]),
    "rotation": (
        always("write /l/a.log"),
        ["rename /l/a.log.1 /l/a.log"],
        ["remove /l/a.log", "rename /l/b /l/a.log"],
    ),
    "new folders keep coming": (
        one_each(*(f"read /www/{name}/a.jpg" for name in ("news", "shop", "team", "blogs"))),
        ["read /www/careers/a.jpg"],
        ["read /www/careers/key.pem", "read /www/.git/a.jpg", "read /private/a.jpg"],
    ),
    "programs": (
        one_each(
            "run /bin/date",
            "run /t/Ab3xK9",
            "run /t/Zq81Lm",
            "run /t/Yy71Km",
            "run /bin/python3.11",
            "run /bin/md5sum",
        ),
        ["run /usr/bin/date", "run /usr/bin/python3.12"],
        ["run /tmp/date", "run /t/Xx11Km", "run /bin/md4sum", "run ./date?"],
    ),
    "releases": (
        always(
            "read /a/releases/main/t/x.html", "read /b/site-main-3f9c2ab/x.html", "read /b/app.1a2b3c4d.css"
        ),
        [
            "read /a/releases/fix-login/t/x.html",
            "read /b/site-next-91be004/x.html",
            "read /b/new.77aa00ff.css",
        ],
        ["read /a/releases/main/.env", "write /a/releases/main/t/x.html", "read /b/private/x.html"],
    ),
    "code": (
        always(
            "read /srv/app/main.py",
            "read /v/site-packages/a/b.py",
            "read /lib/x/libc.so.6",
            "write /srv/up/1.jpg",
        ),
        [
            "read /srv/app/sub/__pycache__/late.cpython-312.pyc",
            "write /srv/app/__pycache__/main.cpython-312.pyc.1401",
            "read /v/site-packages/new-2.0.dist-info/METADATA",
            "read /usr/lib/x/libnew.so.1.2",
        ],
        [
            "write /srv/app/main.py",
            "write /srv/app/__pycache__/main.pyc",
            "read /srv/app/key",
            "read /srv/up/x.py",
        ],
    ),
    "code does not reach into uploads": (
        always("read /w/s/index.php", "write /w/s/up/1.jpg"),
        ["read /w/s/late.php"],
        ["read /w/s/up/x.php"],
    ),
    "relative names": (
        always("write base/1/2", "read /www/a.html"),
        ["write base/5/77"],
        ["write /db/base/1/2?", "read a.html?", "write .ssh/authorized_keys"],
    ),
    "one peer": (
        always("connect 10.0.0.5:5432"),
        [],
        ["connect 10.0.0.6:5432", "connect 10.0.0.5:22", "bind 10.0.0.5:5432"],
    ),
    "one high port": ([["bind 0.0.0.0:50051"]], [], ["bind 0.0.0.0:44444"]),
    "changing ports": (
        one_each("connect [::1]:40001", "connect [::1]:50002"),
        ["connect [::1]:45000"],
        ["connect [::1]:4444"],
    ),
    "changing hosts": (
        one_each(*(f"connect 10.0.0.{n}:80" for n in (1, 2, 3))),
        ["connect 10.0.0.9:80"],
        ["connect 10.0.1.9:80"],
    ),
    "changing subnets": (
        one_each(*(f"connect {n}.1.1.1:443" for n in range(1, 9))),
        ["connect [::2]:443"],
        ["connect 1.1.1.1:4444"],
    ),
    "links": (
        always("write /out/1.txt /in/a.txt", "read /www/1.html"),
        ["write /out/2.txt /in/a.txt"],
        ["write /out/2.txt /etc/shadow", "read /www/2.html  /etc/shadow"],
    ),
    "names are never patterns": (always("read /a/*", "read /b/**/#"), [], ["read /a/x", "read /b/c/1"]),
}


@pytest.mark.parametrize("salt", [0, 7])
@pytest.mark.parametrize("case", CASES)
def test_what_generalises_and_what_does_not(case, salt):
    """A name with a question mark is not judged."""
    recordings, familiar, strange = CASES[case]
    seen = [text for recording in recordings for text in recording]
    assert unfamiliar(recordings, seen + familiar + [text.rstrip("?") for text in strange], salt) == strange


@pytest.mark.parametrize(
    ("template", "alphabet", "length"),
    [
        ("/tmp/php{}", string.ascii_letters + string.digits, 6),
        ("/tmp/tmp{}/out.txt", string.ascii_lowercase + string.digits + "_", 8),
        ("/tmp/{}", string.ascii_lowercase + string.digits + "_", 8),
        ("/var/lib/php/sess_{}", string.ascii_lowercase + string.digits, 26),
        ("/data/.state.json.{}", string.ascii_letters + string.digits, 6),
        ("/backups/db-20270101-{}/dump.sql", string.ascii_letters + string.digits, 10),
        ("/jobs/{0}{0}-{0}-{0}-{0}-{0}{0}{0}/out", "0123456789abcdef", 4),
        ("/spool/job-{}", string.ascii_lowercase, 8),
    ],
)
def test_four_temporary_names_in_one_recording_cover_all_others(template, alphabet, length):
    generator = np.random.default_rng(0)
    for _ in range(10):
        names = [
            "write " + template.format("".join(generator.choice(list(alphabet), length))) for _ in range(50)
        ]
        assert unfamiliar([names[:4]], [*names, "write /tmp/x.php"]) == ["write /tmp/x.php"]


def test_whatever_was_seen_is_familiar():
    generator = np.random.default_rng(0)
    parts = [
        "a",
        "b1",
        "3f",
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
        "{",
        "\\",
        "\n",
    ]
    parts += [
        "1.2",
        "releases",
        "a.py",
        "b.so.1",
        "vendor",
        "__pycache__",
        "a.JPG",
        "x.pdf",
        "a-1.2.css",
        "bin",
    ]
    parts += [f"name{letter}" for letter in "abcdefgh"]
    for trial in range(150):
        starts = ["read x", "read /", "write /", "remove /", "run /", "bind @"]
        recordings = [
            [
                generator.choice(starts) + "/".join(generator.choice(parts, depth))
                for depth in generator.integers(1, 5, 40)
            ]
            for _ in range(3)
        ]
        assert (
            unfamiliar(recordings, [text for recording in recordings for text in recording], trial % 2) == []
        )
    assert unfamiliar([[deep := "read " + "/a" * 2000]], [deep]) == []


def test_endless_new_names_are_learned_in_flat_memory():
    learning, generator, letters = Learning(), np.random.default_rng(0), list(string.ascii_lowercase)
    for _ in range(4):
        names = ["write /up/" + "".join(row) + ".jpg" for row in generator.choice(letters, (16_000, 12))]
        before = learning.new_objects
        learning.add(traces_of([names]), [0])
    assert learning.new_objects == before
    assert learning.profile()[0].workloads[0].objects == {"write": ["/up/*.jpg"]}
