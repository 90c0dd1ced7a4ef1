"""The `learn` and `profile` commands: a detector of rules alone, and its profile as text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tracecrf.atomic import require_no_input, require_ours
from tracecrf.detection.compatibility import recorded_alike
from tracecrf.detection.detector import Detector
from tracecrf.detection.legacy.profile import Format3Profile
from tracecrf.detection.no_model import NO_MODEL, no_model
from tracecrf.detection.storage import SIGNATURE
from tracecrf.errors import TracecrfError
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.readers.reading import read_traces
from tracecrf.readers.summary import describe_skipped
from tracecrf.rules.document import from_yaml, to_yaml
from tracecrf.rules.learning import Learning
from tracecrf.rules.profile import Profile
from tracecrf.terminal import tell, write_lines
from tracecrf.traces import Traces

_NGRAM = 6


def check_output(output: Path, inputs: Iterable[str | Path] = ()) -> None:
    require_no_input(output, inputs)
    require_ours(output, SIGNATURE)


def read_normal(paths: Sequence[str], **options: Any) -> Traces:
    traces = read_traces(*paths, **options)
    for line in describe_skipped(traces.skipped):
        tell(line)
    if not len(traces.calls):
        raise TracecrfError("the input holds no system calls")
    if traces.labels is not None and np.any(traces.labels == 1):
        raise TracecrfError("the input labels some traces as intrusions, and this command takes normal ones")
    return traces


def learn(paths: Sequence[str], output: Path, **reading: str | None) -> None:
    check_output(output, paths)
    learning = Learning()
    learning.add(read_normal(paths, **reading))
    for line in save_learned(learning, output):
        tell(line)


def save_learned(learning: Learning, output: Path) -> list[str]:
    """Gives a summary."""
    if not learning.calls:
        raise TracecrfError("there were no system calls to learn from")
    profile, notes = learning.profile()
    model = no_model(Vocabulary(tuple(sorted(learning.vocabulary)), _NGRAM))
    architectures, only_objects = recorded_alike(learning.sources)
    Detector(model, NO_MODEL, profile, architectures=architectures, only_objects=only_objects).save(output)
    patterns = sum(len(own) for one in profile.workloads for own in one.objects.values())
    names = [str(one.who) for one in profile.workloads]
    workloads = ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if names[10:] else "")
    return [
        f"Learned {patterns:,} patterns from {learning.calls:,} calls, for {workloads}.",
        *notes,
        f"Wrote {output}, for its owner alone: it holds paths and addresses. `tracecrf profile` shows them.",
    ]


def show_profile(path: Path) -> None:
    profile = Detector.load(path, only_to_judge=True).profile
    if not profile:
        raise TracecrfError(f"{path} has no profile: make one with `tracecrf learn`")
    if isinstance(profile, Format3Profile):
        tell("This detector is of an earlier format, of which only the exceptions can be shown.")
    write_lines(to_yaml(profile).split("\n")[:-1])


def set_profile(path: Path, edited: Path, output: Path) -> None:
    check_output(output, [path, edited])
    detector, document = Detector.load(path), from_yaml(edited.read_bytes(), str(edited))
    profile = detector.profile or Profile()
    if bool(document.workloads) != bool(profile.workloads):
        problem = "leaves no workload" if profile.workloads else f"has workloads, and {path} cannot take any"
        raise TracecrfError(f"{edited}, line 1: this profile {problem}")
    patterns = (pattern for one in document.workloads for own in one.objects.values() for pattern in own)
    if not profile.salt and any(pattern.startswith("/{") for pattern in patterns):
        raise TracecrfError(f"{edited}, line 1: this is another detector's profile, with hashes for names")
    replace(detector, profile=profile.with_document(document)).save(output)
    tell(f"Wrote {output}.")
