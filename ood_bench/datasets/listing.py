"""Listing a dataset's files, and telling when they have changed."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ood_bench.core.files import cache_dir, cached, digest
from ood_bench.core.terminal import track

_SYSTEM_FILES = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "icon\r", "$recycle.bin"}
MANY_FILES = 20_000


def visible(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without what operating systems leave behind."""
    with os.scandir(folder) as entries:
        kept = [
            each
            for each in entries
            if not each.name.startswith(".") and each.name.lower() not in _SYSTEM_FILES
        ]
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in visible(folder) if entry.is_dir()]


def _hash_file(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def fingerprint_files(files: Sequence[Path]) -> str:
    """A hash of the files' bytes, in order. It is remembered for as long as none of them is touched."""
    stamps = hashlib.sha256()
    for file in files:
        status = file.stat()
        stamps.update(
            os.fsencode(f"{file} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
        )

    def write(memo: Path) -> None:
        with ThreadPoolExecutor() as pool:
            hashes = pool.map(_hash_file, files)
            memo.write_text(
                digest(
                    list(track(hashes, "Checking files", len(files)) if len(files) > MANY_FILES else hashes)
                )
            )

    return cached(cache_dir() / "fingerprints" / stamps.hexdigest()[:32], write).read_text()
