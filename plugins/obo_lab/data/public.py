"""The public data sets: where they are found, and where they come from."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import attrs
import torch
lazy from sklearn.datasets import load_digits

from obo_lab.data import formats
from obo_lab.data.dataset import Dataset, Samples
from obo_lab.errors import DataError
lazy from obo_lab.data import download

#: How the training labels begin, which tells apart the sets whose files have the same names.
_FIRST_LABELS = {
    "mnist": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4],
    "fashion-mnist": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5],
}


def _first_file(names: Sequence[str], folders: Sequence[Path]) -> Path | None:
    return next(filter(Path.is_file, (f / name for f in folders for name in names)), None)


def _home(name: str, directory: Path | None) -> Path:
    return download.cache() / name if directory is None else directory


@attrs.frozen
class Idx:
    """A set published as four IDX files: training images and labels, then those for testing."""

    name: str
    torchvision_folder: str
    address: str
    checksums: Mapping[str, str]

    def __call__(self, directory: Path | None) -> Dataset:
        home = _home(self.name, directory)
        # The set's own folders come first, because MNIST and Fashion-MNIST share file names.
        folders = [home / self.name, home / self.torchvision_folder / "raw", home, home / "raw"]
        found = {}
        for name in self.checksums:
            plain = name.removesuffix(".gz")
            found[name] = _first_file([name, plain, plain.replace("-idx", ".idx")], folders)
        own = home if directory is None else home / self.name
        if missing := {name: self.checksums[name] for name, path in found.items() if not path}:
            download.fetch(self.address, missing, own)
        paths = [path or own / name for name, path in found.items()]
        train, test = formats.read_idx(*paths[:2]), formats.read_idx(*paths[2:])
        for other, firsts in _FIRST_LABELS.items():
            if other != self.name and train.labels[: len(firsts)].tolist() == firsts:
                raise DataError(
                    f"{paths[1]} belongs to {other}, whose files have the same names as those of "
                    f"{self.name}. Keep each set in a subfolder with its name, as in {own}."
                )
        return Dataset(name=self.name, train=train, test=test, clean=True)


@attrs.frozen
class Cifar:
    """CIFAR-10 in its binary version, as an archive or unpacked."""

    address: str
    archive: str
    checksum: str

    def __call__(self, directory: Path | None) -> Dataset:
        home = _home("cifar10", directory)
        folders = [home, home / "cifar-10-batches-bin", home / "cifar10"]
        names = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
        paths = [path for name in names if (path := _first_file([name], folders))]
        if len(paths) == len(names):
            *parts, test = map(formats.read_cifar, paths)
        else:
            if not (archive := _first_file([self.archive], folders)):
                download.fetch(self.address, {self.archive: self.checksum}, home)
            *parts, test = formats.read_cifar_archive(archive or home / self.archive, names)
        train = Samples(torch.cat([p.inputs for p in parts]), torch.cat([p.labels for p in parts]))
        return Dataset(name="cifar10", train=train, test=test, clean=True)


def digits(directory: Path | None) -> Dataset:
    """The UCI digits that scikit-learn bundles, with a fixed quarter set aside for testing."""
    bundle = load_digits()
    samples = Samples(torch.tensor(bundle.images[:, None] / 16).float(), bundle.target)
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    cut = len(samples) // 4
    return Dataset(name="digits", train=samples[order[cut:]], test=samples[order[:cut]], clean=True)


_IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
_MNIST_SUMS = (
    "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
)
_FASHION_SUMS = (
    "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
)

LOADERS: dict[str, Callable[[Path | None], Dataset]] = {
    "digits": digits,
    "mnist": Idx(
        "mnist",
        "MNIST",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        dict(zip(_IDX_FILES, _MNIST_SUMS, strict=True)),
    ),
    "fashion-mnist": Idx(
        "fashion-mnist",
        "FashionMNIST",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        dict(zip(_IDX_FILES, _FASHION_SUMS, strict=True)),
    ),
    "cifar10": Cifar(
        "https://www.cs.toronto.edu/~kriz/",
        "cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
}
