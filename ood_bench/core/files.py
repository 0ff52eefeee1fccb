"""Files that are whole or absent, and the cache that several processes share."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ood_bench.core.terminal import say


def cache_dir() -> Path:
    return Path(os.environ.get("OOD_BENCH_CACHE") or user_cache_path("ood_bench")).expanduser()


def default_data_dir() -> Path:
    return Path(os.environ.get("OOD_BENCH_DATA") or cache_dir() / "data").expanduser()


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yields a path beside `target`. The file or folder made there becomes `target` in one step.

    The name is fixed, so the next writer clears what a killed one left; writers must hold a lock.
    """
    staged = target.with_name(f".partial-{target.name}")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove(staged)
    try:
        yield staged
        if staged.is_file():
            with staged.open("rb+") as file:
                os.fsync(file.fileno())
        staged.replace(target)
    except OSError as error:
        if error.errno is not None:
            error.filename = error.filename or str(target)
        raise
    finally:
        _remove(staged)


def write_json(target: Path, value: Any) -> None:
    with atomic(target) as staged:
        staged.write_bytes(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def cached(target: Path, make: Callable[[Path], object], wait: bool = True) -> Path:
    """`target`, made by `make(path)` unless it exists. Of several processes, one makes it.

    With `wait=False` the call returns at once if another process is at work, and `target` may be absent.
    """
    if target.exists():
        return target
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        lock.acquire(timeout=2 if wait else 0)
    except Timeout:
        if not wait:
            return target
        say(f"Waiting for another process to finish {target}")
        lock.acquire()
    try:
        if not target.exists():
            with atomic(target) as staged:
                make(staged)
    finally:
        lock.release()
    return target
