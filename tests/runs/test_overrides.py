import tempfile
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tracecrf.runs.overrides import for_hydra


def values(argument, *flags):
    """What the config holds in each job."""
    [override] = OverridesParser.create().parse_overrides(for_hydra([argument], "-m" in flags))
    texts = list(override.sweep_string_iterator()) if override.is_sweep_override() else None
    parsed = (
        [OverridesParser.create().parse_override(f"key={text}") for text in texts] if texts else [override]
    )
    return OmegaConf.to_container(OmegaConf.create([each.value() for each in parsed]), resolve=True)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.text("aé ~=,'\"[]{}$\\():*#", min_size=1, max_size=8), st.sampled_from([(), ("-m",)]))
def test_any_path_that_exists_arrives_as_typed(name, flags):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / name
        path.touch()
        assert values(f"data.normal={path}", *flags) == [str(path)]


@pytest.mark.parametrize(
    ("argument", "flags", "expected"),
    [
        ("data.normal=[é 1, a,b]", (), [["é 1", "a,b"]]),
        ("data.normal=['x,y',z]", (), [["x,y", "z"]]),
        ("data.normal='x=y'", (), ["x=y"]),
        ("data.normal=x,y", (), ["x,y"]),
        ("data.normal=x,a,b", ("-m",), ["x", "a,b"]),
        ("data.normal=[x,y],[z]", ("-m",), [["x", "y"], ["z"]]),
        ("data.normal=logs/*.é", (), ["logs/*.é"]),
        ("data.normal=2024", (), ["2024"]),
        ("data.intrusion=null", (), [None]),
        ("hydra.sweep.dir=~/ü=1,2", ("-m",), ["/home/ü=1,2"]),
        ("ngram=1,2", ("-m",), [1, 2]),
    ],
)
def test_lists_sweeps_and_quotes(argument, flags, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home")
    Path("a,b").touch()
    assert values(argument, *flags) == expected
