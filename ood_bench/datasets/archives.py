"""Unpacking archives from the network or from users."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from ood_bench.core.errors import UserError

ARCHIVE_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
MAX_UNPACKED_BYTES = 500 * 10**9


def is_archive(file: Path) -> bool:
    return file.name.lower().endswith(ARCHIVE_ENDINGS)


def _check_size(archive: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise UserError(
            f"{archive} unpacks to more than {MAX_UNPACKED_BYTES / 1e9:.0f} GB, which is the limit."
        )


def _within_limit(archive: Path, tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    total = 0
    for member in tar:
        total += member.size
        _check_size(archive, total)
        yield member


def unpack(archive: Path, folder: Path) -> None:
    """Nothing is written outside `folder`: zipfile strips such paths, and tar's data filter refuses them."""
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                _check_size(archive, sum(member.file_size for member in zipped.infolist()))
                zipped.extractall(folder)
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(folder, _within_limit(archive, tar), filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Could not unpack {archive}: {str(error).splitlines()[0]}") from None
