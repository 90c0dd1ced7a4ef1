"""The files of named data sets: found on disk or downloaded, and always checked."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from platformdirs import user_cache_path

from tracecrf.datasets.options import DataOptions
from tracecrf.errors import TracecrfError
from tracecrf.hashing import hash_file
from tracecrf.terminal import tell

SAMPLE_FOLDER = Path(__file__).parent / "sample"
_TIMEOUT_SECONDS = 30


def cache_folder() -> Path:
    return Path(os.environ.get("TRACECRF_CACHE") or user_cache_path("tracecrf", appauthor=False)).expanduser()


def with_files_found(options: DataOptions) -> DataOptions:
    """With paths in place of the names of the set's own files. Downloads those that are missing."""
    folder = Path(os.environ.get("TRACECRF_DATA") or cache_folder() / "data").expanduser() / options.name
    missing = [name for name, file in options.downloads.items() if not _is_whole(folder / name, file.sha256)]
    if missing:
        tell(f"Downloading {options.name} to {folder}")
        tell(f"Source: {options.source or 'not stated'}")
        tell(f"Terms: {options.terms or 'not stated'}")
    for name in missing:
        _download(folder / name, **dict(options.downloads[name]))
    own = {name: folder / name for name in options.downloads}
    own |= {name: SAMPLE_FOLDER / name for name in options.bundled}

    def found(entry: str) -> list[str]:
        return [str(path) for name, path in own.items() if fnmatchcase(name, entry)] or [entry]

    # Sorted, since calls are numbered in the order of reading.
    paths = {
        role: sorted((path for entry in entries for path in found(entry)), key=os.path.realpath)
        for role, entries in options.paths.items()
    }
    return options.model_copy(update=paths)


def _is_whole(path: Path, sha256: str) -> bool:
    if not path.is_file():
        return False
    whole = hash_file(path) == sha256.lower()
    if not whole and os.environ.get("TRACECRF_DATA"):  # The user may have put it there, so it is kept.
        raise TracecrfError(f"{path} has the wrong checksum: delete it, and it will be downloaded again")
    return whole


def _download(path: Path, url: str, sha256: str) -> None:
    import pooch
    from requests import RequestException
    from requests.exceptions import ChunkedEncodingError
    from tqdm import tqdm

    pooch.get_logger().setLevel("WARNING")
    by_hand = f"Try again, or get {url} yourself and save it as {path}"
    try:
        with tqdm(desc=path.name, total=1, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            downloader = pooch.HTTPDownloader(progressbar=bar, timeout=_TIMEOUT_SECONDS)
            path.parent.mkdir(parents=True, exist_ok=True)
            pooch.retrieve(url, f"sha256:{sha256}", path.name, path.parent, downloader=downloader)
    except ChunkedEncodingError as error:
        raise TracecrfError(f"the download was cut short. {by_hand}") from error
    except RequestException as error:
        reason = "no connection" if error.response is None else f"HTTP {error.response.status_code}"
        raise TracecrfError(f"cannot download {path.name} ({reason}). {by_hand}") from error
    except ValueError as error:
        raise TracecrfError(f"the download has the wrong checksum and was discarded. {by_hand}") from error
    except OSError as error:
        raise TracecrfError(
            f"cannot write {path}: {error.strerror}. Set TRACECRF_DATA to a folder that you can write to"
        ) from error
