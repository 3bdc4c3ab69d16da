import io
import json
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from icnjax import data
from icnjax.errors import UsageError

CLASS_NAMES = ("pear", "apple", "fig")


class Fruit(tfds.core.GeneratorBasedBuilder):
    """Uniform images whose red value is 50 times their label."""

    VERSION = tfds.core.Version("1.0.0")
    IMAGE_SIZES = ((6, 6),)

    def _info(self):
        # The keys differ from the defaults, so that the reader must use `supervised_keys`.
        features = {
            "pixels": tfds.features.Image(),
            "species": tfds.features.ClassLabel(names=CLASS_NAMES),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("pixels", "species"),
        )

    def _split_generators(self, download_manager):
        labels_by_split = {"train": [0, 1, 2] * 4, "validation": [1, 2], "test": [-1] * 3}
        return {split: self._generate_examples(labels) for split, labels in labels_by_split.items()}

    def _generate_examples(self, labels):
        for index, label in enumerate(labels):
            size = self.IMAGE_SIZES[index % len(self.IMAGE_SIZES)]
            image = Image.new("RGB", size, (50 * abs(label), 7, 9))
            yield index, {"pixels": image, "species": label}


class MixedSizeFruit(Fruit):
    IMAGE_SIZES = ((6, 6), (9, 5))


class MixedModeFruit(Fruit):
    """Encoded palette, RGBA and CMYK images, whose left third is white."""

    def _generate_examples(self, labels):
        for index, label in enumerate(labels):
            image = Image.new("RGB", (18, 6), (50 * abs(label), 7, 9))
            image.paste("white", (0, 0, 6, 6))
            variants = [
                (image.quantize(), "PNG"),
                (image.convert("RGBA"), "PNG"),
                (image.convert("CMYK"), "JPEG"),
            ]
            variant, image_format = variants[index // 3 % 3]
            buffer = io.BytesIO()
            variant.save(buffer, image_format, quality=100)
            yield index, {"pixels": io.BytesIO(buffer.getvalue()), "species": label}


@pytest.fixture(scope="module")
def prepared_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tfds")
    for builder_class in (Fruit, MixedSizeFruit, MixedModeFruit):
        builder_class(data_dir=directory, file_format="array_record").download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    return directory


@pytest.fixture
def train_tfrecord_path(prepared_directory, tmp_path, monkeypatch):
    """Convert a copy of `Fruit` to TFRecord with tensorboardX, and return its training shard."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    directory = shutil.copytree(prepared_directory / "fruit", tmp_path / "fruit") / "1.0.0"
    for shard_path in list(directory.glob("*.array_record*")):
        writer = RecordWriter(str(shard_path).replace("array_record-", "tfrecord-"))
        records = ArrayRecordDataSource(str(shard_path))
        for index in range(len(records)):
            writer.write(records[index])
        writer.close()
        shard_path.unlink()
    info_path = directory / "dataset_info.json"
    info_path.write_text(json.dumps(json.loads(info_path.read_text()) | {"fileFormat": "tfrecord"}))
    (train_path,) = directory.glob("*train.tfrecord*")
    return train_path


def assert_is_fruit_dataset(dataset, image_size):
    assert dataset.train.class_names == CLASS_NAMES
    assert dataset.train.images.shape == (12, image_size, image_size, 3)
    assert sorted(dataset.test.labels) == [1, 2]
    for split in (dataset.train, dataset.test):
        assert (split.images[..., 0] == 50 * split.labels[:, None, None]).all()


def test_load_reads_array_record_format(prepared_directory, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(prepared_directory))
    assert_is_fruit_dataset(data.load("tfds:fruit"), image_size=6)


@pytest.mark.usefixtures("train_tfrecord_path")
def test_load_reads_tfrecord_format():
    assert_is_fruit_dataset(data.load("tfds:fruit"), image_size=6)


def test_load_rejects_tfrecord_with_missing_records(train_tfrecord_path):
    train_tfrecord_path.write_bytes(b"")
    with pytest.raises(UsageError, match="0 of its 12"):
        data.load("tfds:fruit")


def test_load_rejects_tfrecord_with_checksum_mismatch(train_tfrecord_path):
    content = train_tfrecord_path.read_bytes()
    corrupt_contents = [content[:-1], content + b"\0"]
    for offset in (7, 8, 40, len(content) - 1):  # In a length, its CRC, a record and its CRC.
        flipped = bytearray(content)
        flipped[offset] ^= 1
        corrupt_contents.append(flipped)
    for corrupt_content in corrupt_contents:
        train_tfrecord_path.write_bytes(corrupt_content)
        with pytest.raises(UsageError, match=f"{train_tfrecord_path.name}.*checksum mismatch"):
            data.load("tfds:fruit")


def test_load_requires_image_size_for_mixed_sizes(prepared_directory, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(prepared_directory))
    with pytest.raises(UsageError, match=r"data\.image_size"):
        data.load("tfds:mixed_size_fruit")
    assert_is_fruit_dataset(data.load("tfds:mixed_size_fruit", image_size=4), image_size=4)


@pytest.mark.parametrize("image_size", [None, 6])
def test_load_converts_whole_images_to_declared_channels(
    prepared_directory, monkeypatch, image_size
):
    monkeypatch.setenv("TFDS_DATA_DIR", str(prepared_directory))
    train = data.load("tfds:mixed_mode_fruit", image_size=image_size).train
    expected_colors = [(50 * label, 7, 9) for label in train.labels]
    np.testing.assert_allclose(train.images[:, 0, -1], expected_colors, atol=2)
    assert train.images[:, :, 0].min() >= 250


def test_load_rejects_unprepared_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(UsageError, match=f"no prepared TFDS dataset named 'fruit'.*{tmp_path}"):
        data.load("tfds:fruit")
