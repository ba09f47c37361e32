import functools
import gzip
import hashlib
import http.server
import io
import struct
import tarfile
import threading

import attrs
import numpy as np
import pytest
import torch

from obo_lab import data
from obo_lab.data import public
from obo_lab.errors import DataError

PIXELS = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype=np.uint8)
LABELS = np.array([3, 0, 9, 1], dtype=np.uint8)
IMAGES_IDX = struct.pack(">4I", 0x803, 4, 32, 32) + PIXELS[:, 0].tobytes()
LABELS_IDX = struct.pack(">2I", 0x801, 4) + LABELS.tobytes()
IDX = dict(zip(public.LOADERS["mnist"].checksums, [IMAGES_IDX, LABELS_IDX] * 2, strict=True))
RECORDS = np.hstack([LABELS[:, None], PIXELS.reshape(4, -1)]).tobytes()
CIFAR_FILES = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Serves the IDX files on loopback, in the place of every real address."""
    root = write_idx(tmp_path / "served")
    sums = {name: hashlib.sha256((root / name).read_bytes()).hexdigest() for name in IDX}
    handler = functools.partial(Quiet, directory=root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as served:
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{served.server_port}/"
        idx = {"checksums": sums}
        for name, more in {"mnist": idx, "fashion-mnist": idx, "cifar10": {}}.items():
            local = attrs.evolve(public.LOADERS[name], address=address, **more)
            monkeypatch.setitem(public.LOADERS, name, local)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("OBO_DATA_DIR", str(tmp_path / "cache"))
        yield root
        served.shutdown()


def write_idx(directory, rename=str):
    directory.mkdir(parents=True)
    for name, content in IDX.items():
        path = directory / rename(name)
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return directory


def assert_samples(samples, channels):
    torch.testing.assert_close(samples.inputs, torch.tensor(PIXELS[:, :channels]) / 255)
    assert samples.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("name", "folder", "rename"),
    [
        ("mnist", "", str),
        ("MNIST", "MNIST/raw", lambda name: name.removesuffix(".gz")),
        ("mnist", "mnist", lambda name: name.removesuffix(".gz").replace("-idx", ".idx")),
        ("FashionMNIST", "FashionMNIST/raw", str),
    ],
)
def test_idx_files_as_people_keep_them(tmp_path, server, name, folder, rename):
    for path in server.iterdir():
        path.unlink()
    write_idx(tmp_path / "own" / folder, rename)
    loaded = data.load(name, tmp_path / "own")
    assert_samples(loaded.train, 1)
    assert_samples(loaded.test, 1)


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(IMAGES_IDX)[:-20],
        gzip.compress(IMAGES_IDX[:-1]),
        gzip.compress(IMAGES_IDX + b"more"),
        gzip.compress(LABELS_IDX * 2),
        gzip.compress(struct.pack(">4I", 0x803, 2**31, 2**31, 2**31)),
        b"<html>Not found</html>",
        b"",
    ],
    ids=["cut", "short", "long", "labels", "vast", "html", "empty"],
)
def test_a_damaged_idx_file_is_named(tmp_path, content):
    (write_idx(tmp_path / "own") / "t10k-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(DataError, match=r"t10k-images-idx3-ubyte\.gz is truncated or is not"):
        data.load("mnist", tmp_path / "own")


def test_a_download_shows_progress_and_is_cached(server, capsys):
    assert_samples(data.load("mnist").train, 1)
    assert "100%" in capsys.readouterr().err
    for path in server.iterdir():
        path.unlink()
    assert_samples(data.load("mnist").test, 1)


@pytest.mark.parametrize("reason", ["wrong checksum", "HTTPError"])
def test_a_failed_download_is_not_kept_and_says_what_to_put_where(tmp_path, server, reason):
    last = server / "t10k-labels-idx1-ubyte.gz"
    last.unlink() if reason == "HTTPError" else last.write_bytes(b"other")
    with pytest.raises(
        DataError, match=rf"{reason}.* in .*own.mnist, .*: t10k-labels-idx1-ubyte\.gz\.$"
    ):
        data.load("mnist", tmp_path / "own")
    assert len(list((tmp_path / "own" / "mnist").iterdir())) == 3


def test_two_sets_with_the_same_file_names_are_downloaded_apart(tmp_path):
    for name in ("mnist", "fashion-mnist"):
        data.load(name, tmp_path / "own")
        assert {path.name for path in (tmp_path / "own" / name).iterdir()} == set(IDX)


def test_the_files_of_one_set_do_not_pass_for_the_other(tmp_path):
    own = write_idx(tmp_path / "own")
    images, labels = (own / name for name in list(IDX)[:2])
    images.write_bytes(gzip.compress(struct.pack(">4I", 0x803, 10, 32, 32) + bytes(10 * 32 * 32)))
    first = bytes([5, 0, 4, 1, 9, 2, 1, 3, 1, 4])
    labels.write_bytes(gzip.compress(struct.pack(">2I", 0x801, 10) + first))
    assert len(data.load("mnist", own).train) == 10
    with pytest.raises(DataError, match="belongs to mnist"):
        data.load("fashion-mnist", own)


def test_cifar_unpacked(tmp_path):
    (folder := tmp_path / "cifar-10-batches-bin").mkdir()
    for name in CIFAR_FILES:
        (folder / name).write_bytes(RECORDS)
    for directory in (tmp_path, folder):
        loaded = data.load("CIFAR-10", directory)
        assert len(loaded.train) == 20
        assert_samples(loaded.test, 3)
    (folder / "data_batch_2.bin").write_bytes(RECORDS[:-1])
    with pytest.raises(DataError, match=r"data_batch_2\.bin is truncated"):
        data.load("cifar10", tmp_path)


def test_cifar_from_its_archive(tmp_path):
    path = tmp_path / "cifar-10-binary.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for name in CIFAR_FILES:
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(RECORDS)
            archive.addfile(member, io.BytesIO(RECORDS))
    assert_samples(data.load("cifar10", tmp_path).train[16:], 3)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(DataError, match=r"cifar-10-binary\.tar\.gz is truncated"):
        data.load("cifar10", tmp_path)


def test_digits():
    digits = data.load("digits")
    assert (len(digits.train) + len(digits.test), digits.classes) == (1797, 10)
    assert (digits.train.inputs.shape[1:], digits.train.inputs.max()) == ((1, 8, 8), 1)


def test_a_download_is_tried_again_and_gets_the_usual_mode(tmp_path, monkeypatch):
    answers, serve = iter([503]), Quiet.do_GET
    monkeypatch.setattr(
        Quiet, "do_GET", lambda self: self.send_error(503) if next(answers, 0) else serve(self)
    )
    assert_samples(data.load("mnist", tmp_path / "own").train, 1)
    (usual := tmp_path / "usual").touch()
    modes = {path.stat().st_mode for path in (tmp_path / "own/mnist").iterdir()}
    assert modes == {usual.stat().st_mode}


def test_a_failed_download_gives_the_http_status(tmp_path, monkeypatch):
    monkeypatch.setattr(Quiet, "do_GET", lambda self: self.send_error(403))
    with pytest.raises(DataError, match="403 Forbidden"):
        data.load("mnist", tmp_path / "own")
