"""Times tracecrf beside its peers, on the same work and cores, and checks that the answers agree."""

import argparse
import json
import os
import platform
from dataclasses import asdict
from importlib import import_module, metadata
from pathlib import Path

import torch

SUITES = sorted(
    path.stem
    for path in Path(__file__).with_name("benchmarks").glob("[a-z]*.py")
    if "\ndef run(" in path.read_text()
)


def environment(device: str) -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.processor(),
        "cores": os.cpu_count(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "python": platform.python_version(),
        "versions": {package.name: package.version for package in metadata.distributions()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmark"), help="folder for results")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    for suite in arguments.suites or SUITES:
        rows = []
        for row in import_module(f"benchmarks.{suite}").run(arguments.device):
            rows.append(asdict(row))
            versus = ""
            if row.peer_seconds is not None:
                versus = f"{row.peer} {row.peer_seconds:.4g} s, {row.peer_seconds / row.seconds:,.1f}x"
            print(f"{row.work:<60} {row.seconds:>10.4g} s  {versus}  {row.note}", flush=True)
        result = {"environment": environment(arguments.device), "rows": rows}
        (arguments.output / f"{suite}-{arguments.device}.json").write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
