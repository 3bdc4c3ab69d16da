"""Tests of the named datasets' readers and downloads, on small files in the same formats."""

import functools
import gzip
import hashlib
import http.server
import socket
import struct
import tarfile
import threading

import numpy as np
import pytest
from scipy.io import savemat

from icnjax import data
from icnjax.data.catalog.downloads import REMOTE_FILES, RemoteFile
from icnjax.data.sources import read_split
from icnjax.errors import UsageError

RNG = np.random.default_rng(0)
GRAYSCALE_IMAGES = RNG.integers(0, 256, (10, 28, 28, 1), np.uint8)
COLOR_IMAGES = RNG.integers(0, 256, (10, 32, 32, 3), np.uint8)
LABELS = RNG.permutation(10).astype(np.uint8)


def write_idx_files(directory):
    images = struct.pack(">4i", 2051, 10, 28, 28) + GRAYSCALE_IMAGES.tobytes()
    labels = struct.pack(">2i", 2049, 10) + LABELS.tobytes()
    for prefix in ("train", "t10k"):
        (directory / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (directory / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))


def write_cifar10_batches(directory):
    records = [
        bytes([label]) + b"".join(image[..., channel].tobytes() for channel in range(3))
        for image, label in zip(COLOR_IMAGES, LABELS, strict=True)
    ]
    batch_directory = directory / "cifar-10-batches-bin"
    batch_directory.mkdir()
    (batch_directory / "test_batch.bin").write_bytes(b"".join(records))
    for index in range(5):
        content = b"".join(records[2 * index : 2 * index + 2])
        (batch_directory / f"data_batch_{index + 1}.bin").write_bytes(content)
    return batch_directory


def write_cifar10_archive(directory):
    with tarfile.open(directory / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(write_cifar10_batches(directory.parent), "cifar-10-batches-bin")


def write_svhn_files(directory, compress=False):
    labels = np.where(LABELS == 0, 10, LABELS)
    for prefix, indices in [("train", slice(6)), ("extra", slice(6, 10)), ("test", slice(10))]:
        variables = {"X": COLOR_IMAGES[indices].transpose(1, 2, 3, 0), "y": labels[indices, None]}
        savemat(directory / f"{prefix}_32x32.mat", variables, do_compression=compress)


def write_npz_file(directory):
    np.savez_compressed(directory / "a.npz", images=GRAYSCALE_IMAGES[:, :4, :4], labels=LABELS)


DATASET_CASES = [
    ("mnist", write_idx_files, GRAYSCALE_IMAGES),
    ("fashion_mnist", write_idx_files, GRAYSCALE_IMAGES),
    ("cifar10", write_cifar10_batches, COLOR_IMAGES),
    ("cifar10", write_cifar10_archive, COLOR_IMAGES),
    ("svhn", write_svhn_files, COLOR_IMAGES),
]


@pytest.fixture
def write_dataset(tmp_path, monkeypatch):
    """Create a dataset's directory under a temporary `ICNJAX_DATA_DIR`, and fill it."""
    monkeypatch.setenv("ICNJAX_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def write_directory(name, write_files):
        directory = tmp_path / name
        directory.mkdir()
        write_files(directory)
        return directory

    return write_directory


@pytest.mark.parametrize(("name", "write_files", "expected_images"), DATASET_CASES)
def test_read_split_parses_publisher_format(write_dataset, name, write_files, expected_images):
    write_dataset(name, write_files)
    for split in ("train", "test"):
        examples = read_split(name, split)
        np.testing.assert_array_equal(examples.images, expected_images)
        np.testing.assert_array_equal(examples.labels, LABELS)


def test_read_split_can_exclude_extra_svhn_images(write_dataset):
    write_dataset("svhn", write_svhn_files)
    np.testing.assert_array_equal(read_split("svhn", "train", extra=False).images, COLOR_IMAGES[:6])


@pytest.mark.parametrize(
    ("name", "write_files"), [(name, write_files) for name, write_files, _ in DATASET_CASES]
)
def test_load_names_corrupt_file_without_modifying_it(write_dataset, name, write_files):
    directory = write_dataset(name, write_files)
    for path in sorted(directory.rglob("*.*")):
        original = path.read_bytes()
        for content in (b"", original[: len(original) * 2 // 3], b"<html>Not found</html>"):
            path.write_bytes(content)
            with pytest.raises(UsageError, match=f"Cannot read .*{path.name}"):
                data.load(name)
            assert path.read_bytes() == content
        path.write_bytes(original)


def corrupt_bytes(content, rng):
    """Truncate, flip, zero, delete or insert a span. Half of the spans start in the header."""
    start = rng.integers(min(len(content), rng.choice([256, len(content)])))
    length = rng.choice([1, 4, 100])
    prefix, span, suffix = (
        content[:start],
        content[start : start + length],
        content[start + length :],
    )
    variants = [
        prefix,
        prefix + bytes(byte ^ 0x5A for byte in span) + suffix,
        prefix + bytes(len(span)) + suffix,
        prefix + suffix,
        prefix + rng.bytes(length) + span + suffix,
    ]
    return variants[rng.integers(len(variants))]


@pytest.mark.parametrize(
    ("name", "write_files", "has_checksum"),
    [
        ("mnist", write_idx_files, True),
        ("cifar10", write_cifar10_archive, True),
        # The publisher's files are compressed. Uncompressed `.mat` files have no checksum.
        ("svhn", functools.partial(write_svhn_files, compress=True), True),
        ("npz", write_npz_file, True),
        ("cifar10", write_cifar10_batches, False),
    ],
)
def test_load_rejects_or_is_unaffected_by_random_corruption(
    write_dataset, name, write_files, has_checksum
):
    directory = write_dataset(name, write_files)
    source = directory / "a.npz" if name == "npz" else name
    paths = sorted(directory.rglob("*.*"))
    expected_fingerprint = data.load(source).compute_fingerprint()
    rng = np.random.default_rng(0)
    trial_count, rejection_count = 200, 0
    for _ in range(trial_count):
        path = rng.choice(paths)
        original = path.read_bytes()
        path.write_bytes(corrupt_bytes(original, rng))
        try:
            dataset = data.load(source)
        except UsageError as error:
            assert path.name in str(error)
            assert "\n" not in str(error)
            rejection_count += 1
        else:
            if has_checksum:
                assert dataset.compute_fingerprint() == expected_fingerprint
        path.write_bytes(original)
    assert rejection_count > trial_count / 2


def test_read_split_names_file_with_corrupt_idx_header(write_dataset):
    directory = write_dataset("mnist", write_idx_files)
    for path in directory.glob("t10k*"):
        original = gzip.decompress(path.read_bytes())
        header_length = 16 if "images" in path.name else 8
        for offset in range(header_length):
            path.write_bytes(gzip.compress(original[:offset] + b"\xff" + original[offset + 1 :]))
            with pytest.raises(UsageError, match=f"Cannot read .*{path.name}"):
                read_split("mnist", "test")
        path.write_bytes(gzip.compress(original))


def register_loopback_files(monkeypatch, directory, port):
    """Make the files in `directory`, at a loopback port, the remote files of MNIST."""
    remote_files = [
        RemoteFile(
            url=f"http://127.0.0.1:{port}/{path.name}",
            sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
        )
        for path in sorted(directory.iterdir())
    ]
    monkeypatch.setitem(REMOTE_FILES, "mnist", remote_files)
    return remote_files


@pytest.fixture
def served_directory(write_dataset, monkeypatch):
    directory = write_dataset("server", write_idx_files)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        serve = functools.partial(server.serve_forever, poll_interval=0.01)
        threading.Thread(target=serve, daemon=True).start()
        register_loopback_files(monkeypatch, directory, server.server_port)
        yield directory
        server.shutdown()


def test_read_split_downloads_missing_files(served_directory, tmp_path, capsys):
    def get_file_modes(directory):
        return {path.name: path.stat().st_mode & 0o444 for path in directory.iterdir()}

    np.testing.assert_array_equal(read_split("mnist", "train").images, GRAYSCALE_IMAGES)
    assert get_file_modes(tmp_path / "mnist") == get_file_modes(served_directory)
    assert capsys.readouterr().out == ""


def test_download_does_not_replace_existing_file(served_directory, tmp_path):
    existing_path = tmp_path / "mnist/t10k-images-idx3-ubyte.gz"
    existing_path.parent.mkdir()
    existing_path.write_bytes(b"local content")
    read_split("mnist", "train")
    assert existing_path.read_bytes() == b"local content"


def test_download_with_wrong_checksum_leaves_no_file(served_directory, tmp_path):
    (served_directory / "t10k-images-idx3-ubyte.gz").write_bytes(b"other content")
    with pytest.raises(UsageError, match="checksum mismatch"):
        data.load("mnist")
    assert list((tmp_path / "mnist").iterdir()) == []


def test_failed_download_lists_urls_and_destination(write_dataset, monkeypatch, tmp_path):
    directory = write_dataset("server", write_idx_files)
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))
        _, port = refusing_socket.getsockname()
        remote_files = register_loopback_files(monkeypatch, directory, port)
        with pytest.raises(UsageError) as error_info:
            data.load("mnist")
    urls = [remote_file.url for remote_file in remote_files]
    for expected in [str(tmp_path / "mnist"), "ICNJAX_DATA_DIR", *urls]:
        assert expected in str(error_info.value)
