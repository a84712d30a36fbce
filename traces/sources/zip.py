"""Reads the traces in a zip. Its names are only labels: nothing is written where they point."""

import io
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from ..errors import TracerecError
from ..format.frames import Buffer
from .files import FOREIGN_MAGIC, LARGEST_READ, SUFFIX, Archive, TraceFile, contents_of, is_metadata

# A trace is compressed already, so a zip shrinks only its headers and repeated definitions.
_MAX_EXPANSION = 20
_SMALL_UNPACKED = 16 << 20

# Python unpacks the other methods without any bound on memory.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED = 1

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, OverflowError)


def traces_in(path: Path, contents: Buffer) -> list[TraceFile]:
    source = Archive(path, len(contents))
    try:
        with zipfile.ZipFile(path if path.is_file() else io.BytesIO(contents)) as archive:
            members = sorted(filter(_is_wanted, archive.infolist()), key=lambda m: m.filename)
            _refuse_unreadable(source, members)
            files = [
                TraceFile(Path(f"{path}/{member.filename}"), _unpack(archive, member), source)
                for member in members
            ]
    except _DAMAGE:
        raise TracerecError(f"{path} is a zip that is cut or damaged; download it again") from None
    except OSError as error:
        raise TracerecError(
            f"{path} cannot be unpacked: {error.strerror}; "
            "download it again, or set TMPDIR to a folder with more room"
        ) from None
    return [file for file in files if file.contents[: len(FOREIGN_MAGIC)] != FOREIGN_MAGIC]


def _is_wanted(member: zipfile.ZipInfo) -> bool:
    name = member.filename.replace("\\", "/").rpartition("/")[2]
    return name.endswith(SUFFIX) and not is_metadata(name)


def _refuse_unreadable(source: Archive, members: list[zipfile.ZipInfo]) -> None:
    """From the directory alone. zipfile yields no more of a member than the directory claims."""
    unpacked = sum(member.file_size for member in members)
    overlaps = sum(member.compress_size for member in members) > source.size
    if overlaps or unpacked > max(_SMALL_UNPACKED, _MAX_EXPANSION * source.size):
        raise TracerecError(
            f"{source.path} would unpack to {unpacked:,} bytes, far more than a zip of traces "
            "of its size does; it is forged or damaged, so get another copy"
        )
    if any(m.flag_bits & _ENCRYPTED or m.compress_type not in _METHODS for m in members):
        raise TracerecError(
            f"{source.path} is encrypted, or packed by another method than deflate; "
            "unzip it, and name the folder"
        )


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Buffer:
    # Without it zipfile checks nothing. Each frame has its own, which keeps the intact ones.
    del member.CRC
    with archive.open(member) as packed:
        if member.file_size <= LARGEST_READ:
            return packed.read(member.file_size)
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(packed, file)
            file.seek(0)
            return contents_of(file)
