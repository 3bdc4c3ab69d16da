"""Reading image datasets that tensorflow-datasets has prepared, without TensorFlow."""

import io
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from icnjax.data.arrays import LabeledImages, check_dataset_size, normalize_image_array
from icnjax.data.images.decoding import open_image_stream, preprocess_array
from icnjax.data.images.resizing import resize_array_to_input
from icnjax.errors import UsageError, wrap_read_errors

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

_ALPHA_MODES = {2: "LA", 4: "RGBA"}  # by channel count
_READ_BATCH_SIZE = 256
_TFRECORD_LENGTH_BYTES = 8
_TFRECORD_CRC_BYTES = 4
_TFRECORD_CRC_MASK_DELTA = 0xA282EAD8


def read_tfds_split(
    name: str, split: str, image_size: int | None, reader_version: int
) -> LabeledImages | None:
    """Read the labeled images of one split of a prepared dataset in `$TFDS_DATA_DIR`.

    Args:
        name: The TFDS name of the dataset.
        split: "train" or "test". A dataset without a labeled `test` split is tested on its
            `validation` split.
        image_size: The side of the square to resize to, or None to keep the size.
        reader_version: Version 1 lets tensorflow-datasets decode the images, and crops them.

    Returns:
        The split, or None if `split` is "test" and there are no labeled held-out images.

    Raises:
        UsageError: If the dataset is not prepared, is corrupt or too large, lacks images, labels
            or a `train` split, or has images of different sizes and `image_size` is None.
    """
    import tensorflow_datasets as tfds  # Slow to import, and only needed here.

    directory = Path(os.environ.get("TFDS_DATA_DIR") or tfds.core.constants.DATA_DIR).expanduser()
    try:
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=directory)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise UsageError(
            f"There is no prepared TFDS dataset named {name!r} in {directory}. "
            f"Set TFDS_DATA_DIR, or install icnjax's tensorflow extra and run: tfds build {name}"
        ) from error
    candidate_splits = ["train"] if split == "train" else ["test", "validation"]
    with wrap_read_errors(f"tfds:{name} in {builder.data_dir}"):
        for candidate in candidate_splits:
            examples = _read_labeled_examples(builder, candidate, image_size, reader_version)
            if examples is not None:
                return examples
        if split == "train":
            raise ValueError(f"it has no labeled train split among {list(builder.info.splits)}")
    return None


def _read_labeled_examples(
    builder: DatasetBuilder, split: str, image_size: int | None, reader_version: int
) -> LabeledImages | None:
    """Read a split, or return None if it does not exist or has no labeled images."""
    import tensorflow_datasets as tfds

    info = builder.info
    image_key, label_key = info.supervised_keys or ("image", "label")
    feature_names = list(info.features.keys())
    if image_key not in feature_names or label_key not in feature_names:
        raise ValueError(f"it needs an image and a label feature, got {feature_names}")
    if split not in info.splits:
        return None
    feature = info.features[image_key]
    # Without TensorFlow, TFDS returns palette indices, alpha and CMYK as if they were colors.
    should_decode = (
        reader_version >= 2
        and isinstance(feature, tfds.features.Image)
        and feature.np_dtype == np.uint8
    )
    decoders = {image_key: tfds.decode.SkipDecoding()} if should_decode else None
    images, labels = [], []
    for example in _iterate_examples(builder, split, decoders):
        if example[label_key] < 0:  # TFDS marks unlabeled images with -1.
            continue
        image = example[image_key]
        if should_decode:
            image = _decode_image_bytes(image, feature.shape[-1] or 3, reader_version)
        image = np.atleast_3d(image)
        if image_size:
            image = resize_array_to_input(image, (image_size, image_size), reader_version)
        images.append(image)
        labels.append(example[label_key])
        check_dataset_size(images[0].nbytes * info.splits[split].num_examples)
        if image.shape != images[0].shape:
            raise ValueError(
                f"it has images of shape {images[0].shape} and {image.shape}. Set data.image_size"
            )
    if not images:
        return None
    return LabeledImages(
        images=normalize_image_array(np.stack(images)),
        labels=np.array(labels, np.int32),
        class_names=tuple(info.features[label_key].names),
    )


def _decode_image_bytes(content: bytes, channel_count: int, reader_version: int) -> np.ndarray:
    """Decode an image to the channels that its feature declares."""
    with open_image_stream(io.BytesIO(content)) as image:
        if channel_count in _ALPHA_MODES:
            return np.asarray(image.convert(_ALPHA_MODES[channel_count]))
        shape = (image.height, image.width, channel_count)
        return preprocess_array(image, shape, None, keep_size=True, reader_version=reader_version)


def _iterate_examples(
    builder: DatasetBuilder, split: str, decoders: Mapping[str, object] | None
) -> Iterator[Mapping[str, Any]]:
    """Yield the decoded features of each example, from TFRecord or ArrayRecord files."""
    info = builder.info
    if info.file_format is None or info.file_format.value == "tfrecord":
        split_info = info.splits[split]
        shards = zip(split_info.filepaths, split_info.shard_lengths, strict=True)
        for path, expected_count in shards:
            records = list(read_tfrecords(path))
            if len(records) != expected_count:
                raise ValueError(
                    f"{path.name} contains {len(records)} of its {expected_count} records"
                )
            for record in records:
                yield info.features.deserialize_example_np(record, decoders=decoders)
    else:
        data_source = builder.as_data_source(split, decoders=decoders)
        for indices in itertools.batched(range(len(data_source)), _READ_BATCH_SIZE, strict=False):
            yield from data_source.__getitems__(indices)


def read_tfrecords(path: Path) -> Iterator[bytes]:
    """Read a TFRecord file, which tensorflow-datasets can do only with TensorFlow.

    A record is a little-endian length and then the data, each followed by its checksum.

    Args:
        path: The file to read.

    Yields:
        The data of each record.

    Raises:
        ValueError: If the file is truncated or a checksum does not match.
    """
    with path.open("rb") as file:
        while length_bytes := file.read(_TFRECORD_LENGTH_BYTES):
            _verify_checksum(length_bytes, file, path)
            record = file.read(int.from_bytes(length_bytes, "little"))
            _verify_checksum(record, file, path)
            yield record


def _verify_checksum(content: bytes, file: BinaryIO, path: Path) -> None:
    """Compare the masked CRC-32C of `content` with the one that follows it in `file`."""
    import google_crc32c  # Only needed here.

    crc = google_crc32c.value(content)
    masked_crc = (((crc >> 15) | (crc << 17)) + _TFRECORD_CRC_MASK_DELTA) & 0xFFFFFFFF
    if file.read(_TFRECORD_CRC_BYTES) != masked_crc.to_bytes(_TFRECORD_CRC_BYTES, "little"):
        raise ValueError(
            f"{path.name} is truncated or corrupt: checksum mismatch before byte {file.tell()}"
        )
