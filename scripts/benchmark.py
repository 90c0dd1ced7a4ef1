"""Times tracecrf beside its peers, on the same work and cores, and checks that the answers agree."""

import argparse
import json
import os
import platform
from dataclasses import asdict
from importlib import import_module, metadata
from pathlib import Path

import torch
from matplotlib.figure import Figure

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


def plot(folder: Path, device: str) -> None:
    """Every ratio to a peer among the results in the folder."""
    rows = [
        row
        for path in sorted(folder.glob(f"*-{device}.json"))
        for row in json.loads(path.read_text())["rows"]
    ]
    ratios = {
        f"{row['work']} ({row['peer']})": row["peer_seconds"] / row["seconds"] for row in rows if row["peer"]
    }
    if not ratios:
        return
    figure = Figure(figsize=(10, 0.9 + 0.22 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color="#50739b", log=True
    )
    axes.bar_label(
        bars, [f"{ratio:,.{int(ratio < 10)}f}x" for ratio in ratios.values()], padding=3, fontsize=8
    )
    axes.set(
        xlabel="times the peer's speed",
        xlim=(min(1, *ratios.values()), 6 * max(ratios.values())),
        ylim=(len(ratios), -1),
    )
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(folder / f"speed-{device}.png", dpi=100)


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
    plot(arguments.output, arguments.device)


if __name__ == "__main__":
    main()
