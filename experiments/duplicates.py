"""Measure the recall, the false merges and the cost of duplicate detection on real images."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from result_files import RESULTS_DIRECTORY, read_json_or_empty

from icnjax.data.images.decoding import decode_image
from icnjax.data.images.discovery import ImageEntry
from icnjax.data.images.indexing import build_image_index
from icnjax.data.options import ReaderOptions
from icnjax.data.sources import read_split

RESULTS_PATH = RESULTS_DIRECTORY / "duplicates.json"
IMAGE_SIZE = 64
SMALL_IMAGE_COUNT = 50_000
SMALL_COPY_COUNT = 500
FACADE_CROPS_PER_PHOTO = 3

type Transform = Callable[[Image.Image, np.random.Generator], Image.Image]
type Results = dict[str, float]


def crop_randomly(image: Image.Image, random: np.random.Generator, limit: float) -> Image.Image:
    """Remove an independent, uniform fraction of up to `limit` from each of the four edges."""
    margins = random.uniform(0, limit, 4) * np.tile(image.size, 2)
    return ImageOps.crop(image, tuple(margins.round().astype(int).tolist()))


TRANSFORMS: dict[str, Transform] = {
    "mirrored": lambda image, _: ImageOps.mirror(image),
    "half_size": lambda image, _: ImageOps.scale(image, 0.5),
    "cropped_12": lambda image, random: crop_randomly(image, random, 0.125),
    "cropped_25": lambda image, random: crop_randomly(image, random, 0.25),
    "mirrored_cropped_25": lambda image, random: ImageOps.mirror(
        crop_randomly(image, random, 0.25)
    ),
}


def compute_group_ids(paths: list[Path], version: int = 2) -> np.ndarray:
    """Index image files as one training split, and return their group IDs."""
    entries = [ImageEntry(path, label="") for path in paths]
    options = ReaderOptions(version=version)
    return build_image_index(entries, [], image_size=IMAGE_SIZE, reader_options=options).group_ids


def write_copies(paths: list[Path], transform: Transform, output_directory: Path) -> list[Path]:
    """Save a transformed JPEG copy of each file, at Pillow's default quality of 75."""
    random = np.random.default_rng(0)
    output_directory.mkdir()
    copy_paths = [output_directory / f"{index}.jpg" for index in range(len(paths))]
    for path, copy_path in zip(paths, copy_paths, strict=True):
        transform(Image.fromarray(decode_image(path, None)), random).save(copy_path)
    return copy_paths


def count_merges(group_ids: np.ndarray) -> Results:
    """Count the images that share a group, and the size of the largest group."""
    sizes = np.bincount(group_ids)[group_ids]
    return {
        "images": len(sizes),
        "merged_images": int((sizes > 1).sum()),
        "largest_group": int(sizes.max()),
    }


def measure_photos(source_directory: Path, output_directory: Path) -> Results:
    """Measure the merges among the originals, and the recall of each kind of copy."""
    paths = sorted(source_directory.glob("*/*.jpg"))
    results = count_merges(compute_group_ids(paths))
    for name, transform in TRANSFORMS.items():
        copy_paths = write_copies(paths, transform, output_directory / name)
        original_ids, copy_ids = compute_group_ids(paths + copy_paths).reshape(2, -1)
        results[f"recall_{name}"] = round(float(np.mean(original_ids == copy_ids)), 3)
    return results


def measure_facade(source_directory: Path) -> Results:
    """Measure how many photos have all of their overlapping training crops in one group."""
    group_ids = compute_group_ids(sorted(source_directory.glob("train/*.jpg")))
    ids_by_crop = group_ids.reshape(FACADE_CROPS_PER_PHOTO, -1)
    recall = (ids_by_crop == ids_by_crop[0]).all(axis=0).mean()
    return count_merges(group_ids) | {"recall": round(float(recall), 3)}


def measure_small_images(dataset_name: str, output_directory: Path) -> Results:
    """Measure the merges and the indexing time of each reader version, with a few added copies."""
    train = read_split(dataset_name, "train")
    assert train is not None
    paths = [output_directory / f"{index}.png" for index in range(SMALL_IMAGE_COUNT)]
    for path, image in zip(paths, train.images, strict=False):
        Image.fromarray(image.squeeze()).save(path, compress_level=1)
    copy_paths = []
    copied_names = ("mirrored", "cropped_12", "cropped_25")
    for index, name in enumerate(copied_names):
        originals = paths[index * SMALL_COPY_COUNT : (index + 1) * SMALL_COPY_COUNT]
        copy_paths += write_copies(originals, TRANSFORMS[name], output_directory / name)

    results: Results = {}
    for version in (1, 2):
        start_time = time.process_time()
        group_ids = compute_group_ids(paths + copy_paths, version)
        measured = {"cpu_seconds": round(time.process_time() - start_time, 1)}
        is_found = group_ids[: len(copy_paths)] == group_ids[len(paths) :]
        for name, recall in zip(copied_names, is_found.reshape(3, -1).mean(axis=1), strict=True):
            measured[f"recall_{name}"] = round(float(recall), 3)
        for key, value in (count_merges(group_ids[: len(paths)]) | measured).items():
            results[f"version_{version}_{key}"] = value
    return results


def main() -> None:
    """Measure the selected datasets, and update their entries in the result file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds flowers, clothing and facade")
    names = ["flowers", "clothing", "facade", "cifar10", "mnist"]
    parser.add_argument("--datasets", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    results = read_json_or_empty(RESULTS_PATH)
    for name in arguments.datasets:
        with tempfile.TemporaryDirectory() as directory:
            if name == "facade":
                results[name] = measure_facade(arguments.data_directory / name)
            elif name in ("flowers", "clothing"):
                results[name] = measure_photos(arguments.data_directory / name, Path(directory))
            else:
                results[name] = measure_small_images(name, Path(directory))
        print(name, results[name], flush=True)
        RESULTS_PATH.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
