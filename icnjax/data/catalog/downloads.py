"""The local directories and download URLs of the named datasets."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs

from icnjax.errors import UsageError

_DOWNLOAD_CHUNK_BYTES = 2**18


class RemoteFile(NamedTuple):
    """A file of a named dataset.

    Attributes:
        url: The publisher's URL.
        sha256: The hexadecimal SHA-256 digest of the file.
    """

    url: str
    sha256: str

    @property
    def name(self) -> str:
        """The file name, which is the last component of the URL."""
        return self.url.split("/")[-1]


def get_data_directory(name: str) -> Path:
    """Locate the directory of a named dataset.

    Args:
        name: The name of the dataset.

    Returns:
        The absolute path `$ICNJAX_DATA_DIR/name`, by default under the user's cache directory.
        It may not exist.
    """
    root = os.environ.get("ICNJAX_DATA_DIR") or platformdirs.user_cache_path("icnjax") / "data"
    return Path(root).expanduser().absolute() / name


def download_missing_files(directory: Path, remote_files: Sequence[RemoteFile]) -> None:
    """Download the files that a directory lacks, and leave the existing ones untouched.

    A file gets its final name only after its checksum has been verified.

    Args:
        directory: The destination, which is created if necessary.
        remote_files: The required files.

    Raises:
        UsageError: If a download fails. The message lists the URLs of all missing files.
    """
    missing_files = [file for file in remote_files if not (directory / file.name).exists()]
    for index, remote_file in enumerate(missing_files):
        try:
            _download_file(remote_file, directory)
        except (OSError, ValueError) as error:
            # pooch raises a plain ValueError for a wrong checksum, and requests raises OSErrors.
            cause = type(error).__name__ if isinstance(error, OSError) else "checksum mismatch"
            urls = "".join(f"\n  {file.url}" for file in missing_files[index:])
            raise UsageError(
                f"Could not download {remote_file.name} ({cause}). Put these files in {directory}, "
                f"or set ICNJAX_DATA_DIR to a directory that contains {directory.name}/:{urls}"
            ) from error


def _download_file(remote_file: RemoteFile, directory: Path) -> None:
    """Download and verify one file. pooch logs the URL and the destination to stderr."""
    import pooch  # Slow to import, and rarely needed.

    path = pooch.retrieve(
        remote_file.url,
        known_hash=f"sha256:{remote_file.sha256}",
        fname=remote_file.name,
        path=directory,
        downloader=pooch.HTTPDownloader(
            progressbar=sys.stderr.isatty(), chunk_size=_DOWNLOAD_CHUNK_BYTES
        ),
    )
    # pooch leaves the file readable only by its owner, but a data directory may be shared.
    Path(path).chmod(directory.stat().st_mode & 0o664)


_MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_FASHION_MNIST_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
_CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/"
_SVHN_URL = "http://ufldl.stanford.edu/housenumbers/"

REMOTE_FILES = {
    "mnist": [
        RemoteFile(
            _MNIST_URL + "t10k-images-idx3-ubyte.gz",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        ),
        RemoteFile(
            _MNIST_URL + "t10k-labels-idx1-ubyte.gz",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        RemoteFile(
            _MNIST_URL + "train-images-idx3-ubyte.gz",
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        ),
        RemoteFile(
            _MNIST_URL + "train-labels-idx1-ubyte.gz",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        ),
    ],
    "fashion_mnist": [
        RemoteFile(
            _FASHION_MNIST_URL + "t10k-images-idx3-ubyte.gz",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        ),
        RemoteFile(
            _FASHION_MNIST_URL + "t10k-labels-idx1-ubyte.gz",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        RemoteFile(
            _FASHION_MNIST_URL + "train-images-idx3-ubyte.gz",
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        ),
        RemoteFile(
            _FASHION_MNIST_URL + "train-labels-idx1-ubyte.gz",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        ),
    ],
    "cifar10": [
        RemoteFile(
            _CIFAR10_URL + "cifar-10-binary.tar.gz",
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
    ],
    "svhn": [
        RemoteFile(
            _SVHN_URL + "extra_32x32.mat",
            "a133a4beb38a00fcdda90c9489e0c04f900b660ce8a316a5e854838379a71eb3",
        ),
        RemoteFile(
            _SVHN_URL + "test_32x32.mat",
            "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
        ),
        RemoteFile(
            _SVHN_URL + "train_32x32.mat",
            "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
        ),
    ],
}
