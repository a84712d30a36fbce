"""Reads the traces in a zip. Member names are only labels, and are never used as paths to write."""

import io
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from ..errors import TracerecError
from ..format.frames import Buffer
from .files import (
    MMAP_THRESHOLD,
    SUFFIX,
    Archive,
    TraceFile,
    contents_of,
    is_macos_metadata,
    is_plain_zstd,
)

# A trace is compressed already, so a zip shrinks only its headers and repeated definitions.
_MAX_EXPANSION = 20
_ALWAYS_SAFE_SIZE = 16 << 20

# Python unpacks the other methods without any bound on memory.
_SAFE_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED_FLAG = 1

_DAMAGED_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    NotImplementedError,
    OverflowError,
)


def traces_in(path: Path, contents: Buffer) -> list[TraceFile]:
    source = Archive(path, len(contents))
    try:
        with zipfile.ZipFile(path if path.is_file() else io.BytesIO(contents)) as archive:
            members = sorted(filter(_may_be_trace, archive.infolist()), key=lambda m: m.filename)
            _refuse_unreadable(source, members)
            files = [
                TraceFile(Path(f"{path}/{member.filename}"), _unpack(archive, member), source)
                for member in members
            ]
    except _DAMAGED_ZIP_ERRORS:
        raise TracerecError(f"{path} is a zip that is cut or damaged; download it again") from None
    except OSError as error:
        raise TracerecError(
            f"{path} cannot be unpacked: {error.strerror}; "
            "download it again, or set TMPDIR to a folder with more room"
        ) from None
    return [file for file in files if not is_plain_zstd(file.contents)]


def _may_be_trace(member: zipfile.ZipInfo) -> bool:
    name = member.filename.replace("\\", "/").rpartition("/")[2]
    return name.endswith(SUFFIX) and not is_macos_metadata(name)


def _refuse_unreadable(source: Archive, members: list[zipfile.ZipInfo]) -> None:
    """Refuse a zip bomb or an unsupported zip, using only the zip's directory.

    The sizes there can be trusted, because zipfile never reads more of a member than they state.
    """
    unpacked = sum(member.file_size for member in members)
    overlaps = sum(member.compress_size for member in members) > source.size
    if overlaps or unpacked > max(_ALWAYS_SAFE_SIZE, _MAX_EXPANSION * source.size):
        raise TracerecError(
            f"{source.path} would unpack to {unpacked:,} bytes, far more than a zip of traces "
            "of its size does; it is forged or damaged, so get another copy"
        )
    if any(m.flag_bits & _ENCRYPTED_FLAG or m.compress_type not in _SAFE_METHODS for m in members):
        raise TracerecError(
            f"{source.path} is encrypted, or uses a compression method other than deflate; "
            "unzip it, and pass the folder"
        )


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Buffer:
    # Disable zipfile's CRC check, which would reject a whole member for one bad byte. Each frame
    # has its own checksum, so the intact frames can still be read.
    del member.CRC
    with archive.open(member) as packed:
        if member.file_size <= MMAP_THRESHOLD:
            return packed.read(member.file_size)
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(packed, file)
            file.seek(0)
            return contents_of(file)
