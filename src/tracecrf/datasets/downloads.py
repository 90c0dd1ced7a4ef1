"""The files of named data sets: found on disk or downloaded, and always checked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracecrf.datasets.folders import cache_folder, own_data_folder
from tracecrf.errors import TracecrfError
from tracecrf.hashing import hash_file
from tracecrf.terminal import tell

_TIMEOUT_SECONDS = 30


def fetch_files(config: Mapping[str, Any]) -> dict[str, Path]:
    """The path of each file in the `downloads` of a data config."""
    downloads = config["downloads"]
    if not isinstance(downloads, Mapping) or not all(
        isinstance(entry, Mapping) and entry.keys() == {"url", "sha256"} for entry in downloads.values()
    ):
        raise TracecrfError("data.downloads must give each file's name a url and a sha256")
    folder = (own_data_folder() or cache_folder() / "data") / str(config["name"])
    paths = {name: folder / name for name in downloads}
    missing = [name for name, path in paths.items() if not _is_whole(path, downloads[name]["sha256"])]
    if missing:
        tell(f"Downloading {config['name']} to {folder}")
        tell(f"Source: {config['source'] or 'not stated'}")
        tell(f"Terms: {config['terms'] or 'not stated'}")
    for name in missing:
        _download(paths[name], **downloads[name])
    return paths


def _is_whole(path: Path, sha256: str) -> bool:
    if not path.is_file():
        return False
    whole = hash_file(path) == str(sha256).lower()
    if not whole and own_data_folder():  # Never overwrite a file that the user may have put there.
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
