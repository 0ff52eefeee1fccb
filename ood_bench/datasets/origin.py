"""Where a dataset's files come from: a folder or archive that the user has, else a checked download."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ood_bench.core.errors import UserError
from ood_bench.core.files import cache_dir, cached, digest
from ood_bench.core.terminal import say
from ood_bench.datasets.archives import ARCHIVE_ENDINGS, is_archive, unpack
from ood_bench.datasets.listing import subfolders

MAX_NESTING = 2
SECONDS_OF_SILENCE = 30


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str | None
    """`sha256:...` or `md5:...`. None only where `convert` checks the files inside."""
    name: str

    @classmethod
    def from_hugging_face(cls, repository: str, revision: str, path: str, sha256: str) -> "Download":
        host = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
        return cls(
            f"{host}/datasets/{repository}/resolve/{revision}/{path}", f"sha256:{sha256}", Path(path).name
        )


def unpack_or_copy(files: Sequence[Path], folder: Path) -> None:
    for file in files:
        if is_archive(file):
            unpack(file, folder)
        else:
            shutil.copyfile(file, folder / file.name)


@dataclass(frozen=True)
class Origin:
    names: tuple[str, ...]
    """What users call the folder or archive. A download goes to the first."""
    markers: tuple[str, ...]
    """Glob patterns. A folder in which one of them matches is the dataset's root."""
    downloads: tuple[Download, ...] = ()
    convert: Callable[[Sequence[Path], Path], None] = unpack_or_copy
    """Turns downloaded files into the dataset's folder."""

    def find(self, data_dir: Path) -> Path | None:
        """The root, if the dataset is already unpacked."""
        known = {name.lower() for name in self.names}
        if data_dir.is_dir() and (
            root := self._root_in(data_dir, MAX_NESTING * (data_dir.name.lower() in known))
        ):
            return root
        # A download for a read-only data folder goes to the cache.
        for parent in (data_dir, cache_dir() / "data"):
            for folder in subfolders(parent) if parent.is_dir() else []:
                if folder.name.lower() in known and (root := self._root_in(folder, MAX_NESTING)):
                    return root
            if self.archive_in(data_dir):
                break
        return None

    def archive_in(self, data_dir: Path) -> Path | None:
        if not data_dir.is_dir():
            return data_dir if data_dir.is_file() else None
        known = {
            f"{name}{ending}".lower() for name in self.names for ending in (*ARCHIVE_ENDINGS, ".parquet")
        }
        return next((file for file in sorted(data_dir.iterdir()) if file.name.lower() in known), None)

    def locate(self, data_dir: Path) -> Path:
        if root := self.find(data_dir):
            return root
        if archive := self.archive_in(data_dir):
            status = archive.stat()
            key = digest([str(archive.resolve()), status.st_size, status.st_mtime_ns])
            folder = cached(cache_dir() / "unpacked" / key, lambda staged: self._convert([archive], staged))
        elif self.downloads:
            existing = next(path for path in (data_dir, *data_dir.absolute().parents) if path.exists())
            parent = (
                data_dir
                if os.access(existing, os.W_OK) and existing.stat().st_mode & 0o222
                else cache_dir() / "data"
            )
            folder = cached(parent / self.names[0], self._download)
        else:
            raise UserError(f"{self.names[0]} is not in {data_dir}. {self._manual_route()}")
        if root := self._root_in(folder, MAX_NESTING + 1):
            return root
        raise UserError(
            f"{archive or folder} does not hold {self.names[0]}: nothing like {self.markers[0]} is in it."
        )

    def _root_in(self, folder: Path, depth: int) -> Path | None:
        if any(next(folder.glob(marker), None) for marker in self.markers):
            return folder
        inner = (self._root_in(subfolder, depth - 1) for subfolder in subfolders(folder)) if depth else ()
        return next(filter(None, inner), None)

    def _convert(self, files: Sequence[Path], folder: Path) -> None:
        say(f"Unpacking {', '.join(file.name for file in files)}")
        folder.mkdir(exist_ok=True)
        self.convert(files, folder)

    def _download(self, folder: Path) -> None:
        import pooch

        pooch.get_logger().setLevel("ERROR")
        incoming = folder / ".incoming"
        for download in self.downloads:
            say(f"Downloading {download.url}")
            downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=SECONDS_OF_SILENCE)
            try:
                pooch.retrieve(
                    download.url, download.checksum, download.name, incoming, downloader=downloader
                )
            except (ValueError, OSError) as error:
                cause = "its checksum is wrong" if "does not match the known hash" in str(error) else error
                raise UserError(
                    f"Could not download {download.url}: {cause}. {self._manual_route()}"
                ) from None
        self._convert([incoming / download.name for download in self.downloads], folder)
        shutil.rmtree(incoming)

    def _manual_route(self) -> str:
        return (
            f"If you have a copy, put its folder or archive in --data_dir, named {self.names[0]} "
            f"or {self.names[0]}.zip, or give it as --data_dir."
        )
