"""Data from a loopback server, from archives and from folders."""

import hashlib
import io
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import run

from ood_bench.core.errors import UserError
from ood_bench.datasets import archives
from ood_bench.datasets.base import create_dataset
from ood_bench.datasets.domainbed import PACS, PACS_CLASSES
from ood_bench.datasets.origin import Download
from ood_bench.datasets.waterbirds import Waterbirds


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OOD_BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def serve(monkeypatch):
    """Points a dataset's downloads at a loopback server, whose `sent` may differ from the promised files."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.send_response(200)
            self.end_headers()
            self.wfile.write(server.sent[self.path[1:]])

        def log_message(self, *_):
            pass

    def promise(dataset, files):
        server.sent, server.requests = dict(files), 0
        downloads = tuple(
            Download(
                f"http://127.0.0.1:{server.server_port}/{name}",
                f"sha256:{hashlib.sha256(content).hexdigest()}",
                name,
            )
            for name, content in files.items()
        )
        monkeypatch.setattr(dataset, "origin", replace(dataset.origin, downloads=downloads))
        return server

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield promise
        server.shutdown()


def parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


@pytest.fixture
def pacs_parquet(tiny_pacs):
    return parquet(
        [
            {
                "image": {"bytes": each.file.read_bytes(), "path": each.file.name},
                "domain": each.domain,
                "label": PACS_CLASSES.index(each.label),
            }
            for each in create_dataset("PACS", tiny_pacs).examples
        ]
    )


def fingerprint(data_dir):
    return create_dataset("PACS", data_dir).fingerprint()


def test_data_arrives_once_for_several_readers_and_equals_the_folder(
    serve, pacs_parquet, tiny_pacs, tmp_path
):
    server = serve(PACS, {"pacs.parquet": pacs_parquet})
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(fingerprint, [tmp_path / "data"] * 3)) == {fingerprint(tiny_pacs)}
    assert server.requests == 1


@pytest.mark.parametrize("fault", ["web page", "half"])
def test_a_bad_download_leaves_no_half_dataset_and_offers_the_manual_route(
    fault, serve, pacs_parquet, tmp_path, capsys
):
    server = serve(PACS, {"pacs.parquet": pacs_parquet})
    server.sent["pacs.parquet"] = (
        b"<html>Quota exceeded</html>" if fault == "web page" else pacs_parquet[:9999]
    )
    with pytest.raises(SystemExit):
        run("data", "fetch", "PACS", data_dir=tmp_path / "data")
    message = capsys.readouterr().err
    assert "checksum is wrong" in message
    assert "put its folder or archive" in message
    assert not [path for path in (tmp_path / "data").iterdir() if path.is_dir()]


def test_what_a_killed_download_left_is_cleared(serve, pacs_parquet, tiny_pacs, tmp_path):
    serve(PACS, {"pacs.parquet": pacs_parquet})
    shutil.copytree(tiny_pacs / "PACS/art_painting", tmp_path / "data/.partial-PACS/art_painting")
    assert fingerprint(tmp_path / "data") == fingerprint(tiny_pacs)


def test_a_read_only_data_folder_is_left_alone(serve, pacs_parquet, tiny_pacs, tmp_path):
    server = serve(PACS, {"pacs.parquet": pacs_parquet})
    (tmp_path / "data").mkdir(mode=0o555)
    assert fingerprint(tmp_path / "data") == fingerprint(tmp_path / "data") == fingerprint(tiny_pacs)
    assert (server.requests, list((tmp_path / "data").iterdir())) == (1, [])


def test_waterbirds_arrives_from_its_three_files(serve, tiny_pacs, tmp_path):
    image = {"bytes": next(tiny_pacs.rglob("*.png")).read_bytes(), "path": None}
    rows = [{"image": image, "label": bird, "place": place} for bird in (0, 1) for place in (0, 1)]
    serve(
        Waterbirds,
        {f"{split}.parquet": parquet(rows * count) for split, count in [("a", 3), ("b", 1), ("c", 2)]},
    )
    source = create_dataset("Waterbirds", tmp_path / "data").load(0, ["test"])
    assert (source.domain.bincount().tolist(), int(source.held_out.sum())) == ([8, 8, 8], 4)


@pytest.mark.parametrize("form", ["zip", "gztar", "parquet", "kfold", "pacs/images", "itself"])
def test_a_users_own_copy_is_found(form, serve, pacs_parquet, tiny_pacs, tmp_path):
    server, given = serve(PACS, {}), [tmp_path]
    if form == "parquet":
        (tmp_path / "PACS.parquet").write_bytes(pacs_parquet)
    elif form in ("zip", "gztar"):
        given.append(Path(shutil.make_archive(tmp_path / "pacs", form, tiny_pacs)))
    else:
        shutil.copytree(tiny_pacs / "PACS", tmp_path / form)
        given = [tmp_path / form] if form == "itself" else given
    assert {fingerprint(each) for each in given} == {fingerprint(tiny_pacs)}
    assert server.requests == 0


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    (tmp_path / "inside").mkdir()
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr("../escaped", "x")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../escaped"))
    archives.unpack(tmp_path / "a.zip", tmp_path / "inside")
    with pytest.raises(UserError, match="outside"):
        archives.unpack(tmp_path / "a.tar", tmp_path / "inside")
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_an_oversized_or_cut_off_archive_is_refused(form, tiny_pacs, tmp_path, monkeypatch):
    archive = Path(shutil.make_archive(tmp_path / "PACS", form, tiny_pacs))
    with monkeypatch.context() as patched, pytest.raises(UserError, match="limit"):
        patched.setattr(archives, "MAX_UNPACKED_BYTES", 10_000)
        fingerprint(archive)
    archive.write_bytes(archive.read_bytes()[:50_000])
    with pytest.raises(UserError, match="Could not unpack"):
        fingerprint(archive)
