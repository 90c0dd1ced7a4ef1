"""The content of a web site that grows, for nginx and PHP."""

import random
from pathlib import Path

WORDS = """
about account amber archive autumn basket bridge camera canvas careers cedar coffee contact copper delta
design events falcon forest garden guide harbour help island journal kettle lantern lemon market meadow news
ocean orchard partners pepper press pricing quartz recipes river saddle shop spring stone summer support
team timber travel valley walnut willow winter
""".split()  # noqa: SIM905
MEDIA = {"jpg": 50, "png": 25, "webp": 8, "pdf": 8, "gif": 3, "svg": 3, "docx": 1, "mp4": 1, "zip": 1}
MISSING = ["apple-touch-icon.png", "ads.txt", "sitemap_index.xml", ".well-known/security.txt", "feed"]


def slug(generator: random.Random) -> str:
    return "-".join(generator.sample(WORDS, generator.randint(1, 3)))


def media_name(generator: random.Random) -> str:
    stem = generator.choice([slug(generator), f"IMG_{generator.randrange(10_000):04}"])
    return f"{stem}.{generator.choices(list(MEDIA), list(MEDIA.values()))[0]}"


def content(generator: random.Random) -> bytes:
    return b"lorem ipsum\n" * min(int(generator.lognormvariate(5.5, 1.5)) + 1, 40_000)


def popular(generator: random.Random, ranked: list[str]) -> str:
    """By Zipf's law, so that the tail is first asked for late or never."""
    return ranked[int((len(ranked) + 1) ** generator.random()) - 1]


def publish(root: Path, generator: random.Random, items: int) -> None:
    """Adds articles, manuals, assets and media, some in new folders."""
    for _ in range(items):
        word, number = generator.choice(WORDS), generator.randrange(1, 13)
        asset = generator.choice(["css", "css", "js", "js", "js", "woff2", "map", "json"])
        file = root / generator.choice(
            [
                f"blog/{slug(generator)}/index.html",
                f"docs/{generator.choice(['en', 'en', 'en', 'de', 'fr'])}/v{number % 3}/{word}.html",
                f"assets/{asset}/{word}.{generator.getrandbits(32):08x}.{asset}",
                f"media/{generator.randint(2021, 2026)}/{number:02}/{media_name(generator)}",
                f"products/{word}/{media_name(generator)}",
            ]
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content(generator))


def ranked_files(root: Path, generator: random.Random) -> list[str]:
    """Each file keeps its rough popularity from run to run, and a few are in fashion in this one."""
    paths = [str(file.relative_to(root)) for file in root.rglob("*") if file.is_file()]
    paths = [path for path in paths if not path.startswith("uploads/") and not path.endswith(".php")]
    paths.sort(key=lambda path: ("/" in path, random.Random(path).random()))
    for path in generator.sample(paths, 5):
        paths.insert(generator.randrange(5, 50), path)
    return paths


def broken_link(generator: random.Random) -> str:
    return generator.choice([*MISSING, f"blog/{slug(generator)}/", f"media/2020/05/{media_name(generator)}"])


def upload_folder(root: Path) -> str:
    """Each run is a new month."""
    year, month = divmod(len(list(root.glob("*/*/"))), 12)
    return f"{2026 + year}/{month + 1:02}"
