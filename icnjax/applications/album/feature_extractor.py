"""The network that computes an album's features. The album stores it as a minimal run."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import jax
import numpy as np

from icnjax import configs
from icnjax.api.load import load, require_classifier
from icnjax.applications.album.copying import compute_file_digest
from icnjax.applications.album.directory import AlbumImage
from icnjax.applications.album.thumbnails import encode_thumbnail
from icnjax.configs.serialization import serialize_value
from icnjax.data.images.discovery import normalize_name
from icnjax.errors import UsageError, wrap_read_errors
from icnjax.evaluation.batching import make_stream_mapper
from icnjax.inference.classifier import Classifier, ClassifierState, normalize_features
from icnjax.pipeline.automatic_fields import resolve_automatic_fields
from icnjax.pipeline.builders import build_inference_augmentation, build_network
from icnjax.pipeline.prediction import iterate_batched_outputs
from icnjax.storage.files import JsonObject
from icnjax.storage.run_directory import (
    CLASSIFIER_FILE,
    CONFIG_FILE,
    MANIFEST_FILE,
    RunDirectory,
)
from icnjax.storage.run_manifest import RunManifest

# A run needs at least two classes, although an album never uses the network's logits.
_PLACEHOLDER_CLASS_NAMES = ("0", "1")


class FeatureExtractor:
    """Computes L2-normalized features with a classifier's network.

    Args:
        classifier: The classifier, of which only the features are used.
        manifest: The content of `run.json`, with which `icnjax.load` can restore the classifier.
        settings: The content of `config.json`.
    """

    def __init__(self, classifier: Classifier, manifest: JsonObject, settings: JsonObject) -> None:
        def compute_features(state: ClassifierState, images: jax.Array) -> dict[str, jax.Array]:
            return {"features": normalize_features(classifier.apply(state, images).features)}

        self._classifier = classifier
        self._manifest = manifest
        self._settings = settings
        self._map_batches = make_stream_mapper(compute_features)

    @classmethod
    def from_run(cls, workdir: str | Path) -> Self:
        """Load the network of a run.

        Args:
            workdir: A finished classification run, or a directory that `save` wrote.

        Returns:
            The feature extractor.

        Raises:
            UsageError: If `workdir` does not contain a trained classifier.
        """
        directory = RunDirectory(workdir)
        classifier = require_classifier(load(workdir), "an album")
        return cls(classifier, directory.read_json(MANIFEST_FILE), directory.read_json(CONFIG_FILE))

    @classmethod
    def from_pretrained(cls, weights: str | None) -> Self:
        """Load the pretrained ResNet-18 of the `photos` preset.

        Args:
            weights: The name or the file of the weights. None selects the preset's weights.

        Returns:
            The feature extractor.

        Raises:
            UsageError: If the weights cannot be read.
        """
        config = resolve_automatic_fields(configs.get("photos"), stored_settings=None)
        if weights:
            config.model.pretrained_resnet18.weights = weights
        class_names = _PLACEHOLDER_CLASS_NAMES
        image_shape = (config.data.image_size, config.data.image_size, 3)
        network = build_network(config, len(class_names), "float32", None)
        state = ClassifierState(
            variables=network.load_pretrained_variables(0, image_shape) or {},
            real_logit=np.float32(0),
        )
        augmentation = build_inference_augmentation(config)
        classifier = Classifier(
            network,
            augmentation,
            state,
            class_names,
            image_shape,
            reader_version=config.data.reader_version,
        )
        manifest = RunManifest(class_names=class_names, image_shape=image_shape).to_json()
        return cls(classifier, manifest, serialize_value(config))

    def save(self, path: Path) -> None:
        """Write the files that `from_run` needs, without calibration or reference features.

        Args:
            path: The directory to write.
        """
        state = self._classifier.learned
        minimal_state = ClassifierState(variables=state.variables, real_logit=state.real_logit)
        directory = RunDirectory(path)
        directory.write_json(MANIFEST_FILE, self._manifest)
        directory.write_json(CONFIG_FILE, self._settings)
        directory.write_arrays(CLASSIFIER_FILE, minimal_state.to_arrays())

    def read_images(self, paths: Iterable[Path]) -> Iterator[tuple[Path, AlbumImage | UsageError]]:
        """Decode image files, and compute their features and thumbnails.

        Args:
            paths: The image files.

        Yields:
            Each path in order, with its unlabeled image or with the error that decoding raised.
        """
        results = iterate_batched_outputs(self._classifier, self._map_batches, paths)
        for path, pixels, outputs in results:
            if isinstance(pixels, UsageError):
                yield path, pixels
                continue
            try:
                with wrap_read_errors(path):
                    file_digest = compute_file_digest(path)
            except UsageError as error:
                yield path, error
                continue
            image = AlbumImage(
                name=normalize_name(path.name),
                label="",
                digest=hashlib.sha256(pixels.tobytes()).hexdigest(),
                file_digest=file_digest,
                features=outputs["features"],
                thumbnail=encode_thumbnail(path, pixels, self._classifier.reader_version),
            )
            yield path, image
