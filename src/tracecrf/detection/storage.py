"""The detector file: tensors, and one JSON description with a checksum. Nothing in it is code."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tracecrf.atomic import write_atomically
from tracecrf.detection.legacy.migrations import migrated
from tracecrf.errors import TracecrfError

FORMAT_VERSION = 4
SIGNATURE = rb'.{8}\{"__metadata__":\{("(format_version|sha256)":"\w+",)*"description":"\{\\"model\\"'
"""How a detector of any format starts."""


class DamagedError(TracecrfError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} is damaged, or is not a detector: {reason}")


def write(path: Path, description: dict[str, Any], arrays: dict[str, NDArray], private: bool = False) -> None:
    text = json.dumps({"model": description["model"]} | description)
    metadata = {"format_version": str(FORMAT_VERSION), "description": text, "sha256": _checksum(text, arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata), private)


def read(path: Path) -> tuple[dict[str, Any], dict[str, NDArray]]:
    if not path.is_file():
        raise TracecrfError(f"there is no detector file at {path}")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if (version := int(metadata["format_version"])) > FORMAT_VERSION:
                raise TracecrfError(
                    f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
                    "release reads: upgrade tracecrf"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if version < 1 or metadata["sha256"] != _checksum(metadata["description"], arrays):
            raise DamagedError(path, "its checksum does not match")
        return migrated(json.loads(metadata["description"]), version), arrays
    except KeyError as missing:
        raise DamagedError(path, f"it has no {missing}") from None
    except OSError as error:
        raise TracecrfError(f"cannot read {path}: {error}") from None
    except (SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(path, error) from None


def _checksum(description: str, arrays: dict[str, NDArray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
