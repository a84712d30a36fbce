"""Finds the trace files in the paths that a user gives: files, folders and zipped CI artifacts."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import TracerecError
from ..format.frames import Buffer
from .files import SUFFIX, ZIP_MAGIC, TraceFile, contents_of, is_macos_metadata, is_plain_zstd

_EMPTY_ZIP_MAGIC = b"PK\x05\x06"

# A virtual environment contains tracerec's sample traces, which are not part of the user's run.
_SKIPPED_FOLDERS = ("site-packages", "dist-packages", "__MACOSX")


def find(paths: Sequence[Path]) -> list[TraceFile]:
    return [
        file
        for path in paths
        for file in (_in_folder(path) if os.path.isdir(path) else _in_file(path))
    ]


def _in_file(path: Path) -> list[TraceFile]:
    contents = _read(path)
    if contents[: len(ZIP_MAGIC)] not in (ZIP_MAGIC, _EMPTY_ZIP_MAGIC) or path.suffix == SUFFIX:
        return [TraceFile(path, contents)]
    if not (files := _in_zip(path, contents)):
        raise TracerecError(
            f"{path} is a zip that holds no {SUFFIX} trace; "
            "check what the CI job uploads, and unpack any zip inside it first"
        )
    return files


def _in_folder(folder: Path) -> list[TraceFile]:
    paths = sorted(_walk(folder))
    files = [TraceFile(path, _read(path)) for path in paths if path.suffix == SUFFIX]
    files = [file for file in files if not is_plain_zstd(file.contents)]
    # A zip next to trace files is either the archive that they came from or unrelated.
    zips = [] if files else [path for path in paths if path.suffix == ".zip"]
    files += [file for path in zips for file in _in_zip(path, _read(path))]
    if not files:
        raise TracerecError(
            f"{folder} holds no {SUFFIX} file that is a trace; pass a trace, or the folder it is in"
        )
    return files


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        # Skipping an unreadable folder could hide a run's faults behind a clean report.
        raise TracerecError(
            f"{error.filename} cannot be read: {error.strerror}; pass the trace files directly"
        )

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [f for f in folders if not f.startswith(".") and f not in _SKIPPED_FOLDERS]
        wanted = (n for n in names if n.endswith((SUFFIX, ".zip")) and not is_macos_metadata(n))
        yield from filter(os.path.isfile, (Path(parent, name) for name in wanted))


def _in_zip(path: Path, contents: Buffer) -> list[TraceFile]:
    from .zip import traces_in  # most commands never need zipfile

    return traces_in(path, contents)


def _read(path: Path) -> Buffer:
    try:
        with path.open("rb") as file:
            return contents_of(file)
    except FileNotFoundError:
        raise TracerecError(
            f"{path} does not exist; check the path, or record a trace with `tracerec run`"
        ) from None
    except OSError as error:
        raise TracerecError(f"{path} cannot be read: {error.strerror}") from None
