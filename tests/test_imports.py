import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from itertools import pairwise
from pathlib import Path

import pytest

import tracecrf

PACKAGE = Path(tracecrf.__file__).parent
PLUMBING = {"errors", "escaping", "terminal", "atomic", "jit", "hashing", "packaged", "schemas"}
ARCHITECTURE = Path(__file__).parents[1] / "docs/architecture.md"


def upstream_in_the_diagram():
    """For each package, those from which arrows lead to it."""
    sources = defaultdict(set)
    for chain in re.findall(r"^\w+(?: -> \w+)+$", ARCHITECTURE.read_text(), re.MULTILINE):
        for source, target in pairwise(chain.split(" -> ")):
            sources[target].add(source)
    for package in list(TopologicalSorter(sources).static_order()):
        sources[package] |= {further for source in sources[package] for further in sources[source]}
    return sources


def test_imports_follow_the_diagram():
    may_import = upstream_in_the_diagram()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    top, *below = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    if top == "tracecrf" and below:
                        assert below[0] in {layer, *PLUMBING, *may_import[layer]}, f"{path}:{node.lineno}"


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], "torch"),
        (["train", "--help"], "torch"),
        (["inspect", "{log}"], "torch"),
        (
            ["scan", str(Path(__file__).parent / "detection/saved/crf-1.safetensors"), "{log}"],
            "pytorch_lightning",
        ),
    ],
)
def test_commands_load_only_what_they_need(arguments, unwanted, tmp_path):
    (tmp_path / "log").write_text("7 read(3) = 0\n7 close(3) = 0\n")
    program = f"import sys; sys.modules[{unwanted!r}] = None; from tracecrf.cli import main; main()"
    filled = [argument.format(log=tmp_path / "log") for argument in arguments]
    result = subprocess.run([sys.executable, "-c", program, *filled], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_no_modules_import_each_other():
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {}
    for name, path in modules.items():
        # What is imported for annotations alone is never loaded.
        run = [
            node for node in ast.parse(path.read_text()).body if "if TYPE_CHECKING" not in ast.unparse(node)
        ]
        imports = [node for top in run for node in ast.walk(top) if isinstance(node, ast.ImportFrom)]
        targets = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
        graph[name] = (targets | {node.module for node in imports}) & modules.keys()
    assert len(list(TopologicalSorter(graph).static_order())) == len(modules)
