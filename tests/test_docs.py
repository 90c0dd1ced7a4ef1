"""The links, options, config keys, Python names and files that the manual shows all exist."""

import doctest
import inspect
import pkgutil
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import pytorch_lightning
import typer
import yaml
from markdown_it import MarkdownIt

from tracecrf.cli import app

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src/tracecrf"
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links_of(page):
    spans = (span for token in tokens_of(page) for span in token.children or ())
    return [urlsplit(address) for span in spans if (address := span.attrGet("href") or span.attrGet("src"))]


def anchors_of(page):
    """As GitHub spells them."""
    tokens = tokens_of(page)
    headings = [tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(span.content for span in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(link, page):
    target = page.parent / unquote(link.path) if link.path else page
    return target.exists() and (not link.fragment or unquote(link.fragment) in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert [link.geturl() for link in links_of(page) if not link.scheme and not resolves(link, page)] == []


def code_of(page):
    """Every code block, with its continued lines joined, and every span of code."""
    tokens = tokens_of(page)
    blocks = [token.content.replace("\\\n", " ") for token in tokens if token.type == "fence"]
    spans = [span.content for token in tokens for span in token.children or () if span.type == "code_inline"]
    return "\n".join(blocks + spans)


CODE = "\n".join(code_of(page) for page in MANUAL)


def options_of(name):
    command = typer.main.get_command(app).commands[name]
    return {option for parameter in command.params for option in parameter.opts if option.startswith("--")}


COMMANDS = sorted(set(typer.main.get_command(app).commands) - {"train"})
TARGETS = {"--pid", "--cgroup", "--unit", "--container"}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_options_of_a_command_are_those_in_the_manual(name):
    lines = re.findall(rf"tracecrf {name} (.*?)(?: -- |$)", CODE, re.MULTILINE)
    [row] = re.findall(rf"^\| \[`{name}`\].*", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    shown, listed = (set(re.findall(r"--[a-z][a-z-]*", text)) for text in (" ".join(lines), row))
    assert shown - {"--help"} <= options_of(name)
    assert listed == options_of(name) - {"--format", "--columns", "--architecture"} - TARGETS


def keys_of(config, prefix):
    for key, value in config.items():
        yield (*prefix, key)
        if isinstance(value, dict):
            yield from keys_of(value, (*prefix, key))


def test_config_keys_exist():
    known = {("trainer", name) for name in inspect.signature(pytorch_lightning.Trainer).parameters}
    known |= {("data", "members", "normal")}
    for file in ROOT.glob("conf/**/*.yaml"):
        # A peer's file is a choice of the group `model`.
        group = tuple(part for part in file.parent.relative_to(ROOT / "conf").parts if part != "peer")
        known |= set(keys_of(yaml.safe_load(file.read_text()), group))
    commands = "\n".join(re.findall(r"(?:train\.py|tracecrf train) .*", CODE))
    shown = re.findall(r"\b((?:model|data|split|trainer|callbacks)(?:\.\w+)+)=", commands)
    shown += re.findall(
        r"^((?:model|data|split|trainer|callbacks)(?:\.\w+)+)(?<!_)(?:=|$)", CODE, re.MULTILINE
    )
    assert shown
    assert [key for key in shown if tuple(key.split(".")) not in known] == []


def test_config_choices_exist():
    groups = "model(?:/[a-z]+)?|data|split|trainer|experiment"
    shown = re.findall(rf"(?<![\w./])({groups})=([a-z](?:[a-z_/,]*[a-z])?)(?:\s|$)", CODE)
    files = {f"conf/{group}/{choice}.yaml" for group, choices in shown for choice in choices.split(",")}
    of_the_reader = {"conf/data/lab.yaml", "conf/model/logistic.yaml", "conf/model/encoder/gated.yaml"}
    assert {file for file in files if not (ROOT / file).exists()} == of_the_reader


def test_python_names_exist():
    names = re.findall(r"\btracecrf\.([A-Z][\w.]*|[\w.]+(?=\())", CODE)
    assert names
    for name in names:
        pkgutil.resolve_name(f"tracecrf:{name}")


def test_files_exist():
    folders = "|".join(["scripts", "tests", "conf", "examples", *(path.name for path in PACKAGE.glob("*/"))])
    paths = set(re.findall(rf"(?<![\w./-])(?:{folders})/[\w/]*(?:\.py|\.yaml)?(?![\w.])", CODE))
    assert paths
    assert [path for path in paths if not ((ROOT / path).exists() or (PACKAGE / path).exists())] == []


@pytest.mark.parametrize("name", ["crf-layer.md", "python.md"])
def test_a_python_session_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = next(token.content for token in tokens_of(ROOT / "docs" / name) if token.type == "fence")
    example = doctest.DocTestParser().get_doctest(session, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0
