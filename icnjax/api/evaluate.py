"""`icnjax.evaluate`: the metrics of a finished run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

from icnjax.api.load import load, require_classifier
from icnjax.configs.validation import is_segmentation
from icnjax.data import LabeledImages, Source
from icnjax.data.segmentation.dataset import load_segmentation_test_split
from icnjax.data.sources import (
    is_image_file_source,
    read_labeled_split,
    read_split,
    read_unlabeled_images,
)
from icnjax.errors import UsageError
from icnjax.evaluation.calibration import compute_calibration_error
from icnjax.evaluation.metrics import (
    compute_auroc,
    compute_class_recalls,
    compute_classification_metrics,
)
from icnjax.inference.classifier import Classifier
from icnjax.inference.segmenter import Segmenter
from icnjax.methods.immune import classify_features
from icnjax.pipeline.builders import build_reader_options, load_dataset
from icnjax.pipeline.manifest import read_run_config
from icnjax.pipeline.robustness import RobustnessEvaluator
from icnjax.storage.files import JsonObject
from icnjax.storage.run_directory import RunDirectory
from icnjax.storage.run_manifest import read_run_manifest


def evaluate(
    workdir: str | Path,
    *,
    data: Source | None = None,
    unfamiliar: Source | Sequence[Source] | None = None,
    attack: str | Sequence[str] = (),
    epsilon: float | None = None,
    steps: int = 40,
    restarts: int = 2,
    limit: int | None = None,
    transfer: str | Path | None = None,
    samples: int = 0,
    model: nn.Module | None = None,
    config: ConfigDict | None = None,
) -> JsonObject:
    """Evaluate a finished run on labeled images, and optionally under attack.

    Args:
        workdir: The run directory.
        data: A source whose test split is evaluated, or all of its images if it has no test
            split. Its classes are matched to the run's by name. The default is the run's test
            split.
        unfamiliar: A source of out-of-distribution images, for `unfamiliar_auroc` and
            `unfamiliar_rejected`. With a sequence of several sources, the result instead has
            `unfamiliar`: the `auroc` and `rejected` of each source, keyed by its name or path, or
            by its index if it is in memory.
        attack: `fgsm`, `pgd`, or a sequence of these.
        epsilon: The L-infinity bound of the attacks on pixels in [0, 1]. The default is 8/255
            for color images and 0.125 for grayscale images.
        steps: The number of PGD steps, in [1, 10,000].
        restarts: The number of PGD restarts, in [0, 1,000].
        limit: The maximum number of images to attack. The default is all.
        transfer: A second run directory. Each network is also evaluated on the adversarial
            images that were generated against the other.
        samples: For a Swapout network, the number of stochastic forward passes to average.
        model: The `model=` argument with which the run was trained, if any.
        config: A config that supplies the run's plug-ins, if any.

    Returns:
        The metrics by name, with those of each class under `classes`, and those of each attack
        under its name.

    Raises:
        UsageError: If the run cannot be loaded, if there are no test images, if an attack option
            is invalid or is set without `attack`, or if `attack` or `unfamiliar` is used with a
            segmentation run.
    """
    attack_names = [attack] if isinstance(attack, str) else attack
    ood_sources = _name_ood_sources(unfamiliar)
    has_attack_options = epsilon is not None or limit is not None or transfer is not None
    if has_attack_options and not attack_names:
        raise UsageError("epsilon, limit and transfer need an attack: --attack=fgsm,pgd.")
    predictor = load(workdir, model=model, config=config, samples=samples)
    directory = RunDirectory(workdir)
    run_config = read_run_config(workdir, config)
    if isinstance(predictor, Segmenter) and not ood_sources and not attack_names:
        return _evaluate_segmenter(predictor, directory, run_config, data)

    classifier = require_classifier(predictor, "an attack" if attack_names else "familiarity")
    transfer_classifier = None
    if transfer:
        transfer_classifier = require_classifier(load(transfer, config=config), "transfer")
    robustness_evaluator = RobustnessEvaluator(
        classifier=classifier,
        transfer_classifier=transfer_classifier,
        attack_names=attack_names,
        epsilon=epsilon,
        steps=steps,
        restarts=restarts,
        limit=limit,
    )
    test = _read_classifier_test_split(classifier, directory, run_config, data)
    ood_familiarities = {
        name: _compute_source_familiarity(classifier, run_config, source)
        for name, source in ood_sources.items()
    }

    logits, familiarity, antibody_predictions = _compute_test_outputs(classifier, test)
    predictions = logits.argmax(-1)
    calibrated_logits = logits / float(classifier.learned.temperature or 1)
    results: JsonObject = {
        "images": len(logits),
        **compute_classification_metrics(logits, test.labels),
        "calibration_error": compute_calibration_error(calibrated_logits, test.labels),
        "familiar": float((familiarity >= classifier.familiar_from).mean()),
    }
    if antibody_predictions is not None:
        results["antibody_accuracy"] = float((antibody_predictions == test.labels).mean())
    results |= _compute_ood_metrics(familiarity, ood_familiarities, classifier.familiar_from)
    results |= robustness_evaluator.evaluate(test, is_correct=predictions == test.labels)
    results["classes"] = compute_class_recalls(predictions, test.labels, classifier.class_names)
    return results


def _name_ood_sources(unfamiliar: Source | Sequence[Source] | None) -> dict[str, Source]:
    if unfamiliar is None:
        return {}
    is_single_source = isinstance(unfamiliar, str) or not isinstance(unfamiliar, Sequence)
    sources = cast(Sequence[Source], [unfamiliar] if is_single_source else unfamiliar)
    return {
        str(source if isinstance(source, str | Path) else index): source
        for index, source in enumerate(sources)
    }


def _compute_source_familiarity(
    classifier: Classifier, run_config: ConfigDict, source: Source
) -> np.ndarray:
    images = read_unlabeled_images(
        source,
        image_size=run_config.data.image_size,
        preprocessor=classifier.preprocessor,
        reader_options=build_reader_options(run_config),
    )
    return classifier.compute_image_outputs(images)["familiarity"]


def _compute_ood_metrics(
    test_familiarity: np.ndarray, ood_familiarities: Mapping[str, np.ndarray], threshold: float
) -> JsonObject:
    """Return top-level keys for a single source, and one nested object for each of several."""
    metrics_by_source = {
        name: {
            "auroc": compute_auroc(test_familiarity, ood_familiarity),
            "rejected": float((ood_familiarity < threshold).mean()),
        }
        for name, ood_familiarity in ood_familiarities.items()
    }
    if len(metrics_by_source) > 1:
        return {"unfamiliar": metrics_by_source}
    return {
        f"unfamiliar_{name}": value
        for metrics in metrics_by_source.values()
        for name, value in metrics.items()
    }


def _evaluate_segmenter(
    segmenter: Segmenter, directory: RunDirectory, run_config: ConfigDict, data: Source | None
) -> JsonObject:
    if data is None:
        test = _read_run_test_split(directory, run_config)
    else:
        test = load_segmentation_test_split(
            data, segmenter.label_map, segmenter.preprocessor, segmenter.image_size
        )
    if test is None:
        raise UsageError("Every pixel of these masks is ignored.")
    pixel_counts = segmenter.count_pixels(test)
    return {
        "images": len(test.labels),
        **pixel_counts.compute_metrics(),
        "classes": pixel_counts.compute_class_metrics(test.class_names),
    }


def _read_run_test_split(directory: RunDirectory, run_config: ConfigDict) -> LabeledImages | None:
    """Read the test split of the source on which the run was trained."""
    manifest = read_run_manifest(directory)
    if manifest.has_custom_data or not manifest.split_sizes.get("test"):
        raise UsageError(f"{directory.path} names no test images. Specify them with --data.")
    source = run_config.data.source
    may_be_split_at_random = (
        run_config.data.folds > 0 or is_image_file_source(source) or is_segmentation(run_config)
    )
    if not may_be_split_at_random:
        return read_split(
            source,
            "test",
            image_size=run_config.data.image_size,
            reader_options=build_reader_options(run_config),
        )
    # Changed data would be split differently, and could move training images into the test split.
    dataset = load_dataset(run_config, None)
    if dataset.compute_fingerprint() != manifest.data_fingerprint:
        raise UsageError(f"{source} has changed. Specify the test images with --data.")
    return dataset.test


def _read_classifier_test_split(
    classifier: Classifier, directory: RunDirectory, run_config: ConfigDict, data: Source | None
) -> LabeledImages:
    """Read the test images, with labels that index the classifier's `class_names`."""
    if data is None:
        test = _read_run_test_split(directory, run_config)
    else:
        test = read_labeled_split(
            data,
            image_size=run_config.data.image_size,
            preprocessor=classifier.preprocessor,
            reader_options=build_reader_options(run_config),
        )
    if test is not None and run_config.data.classes:
        test = test.filter_classes(classifier.class_names)
    if test is None or len(test.labels) == 0:
        raise UsageError(f"There are no test images of the classes {list(classifier.class_names)}.")
    return test.remap_labels(classifier.class_names)


def _compute_test_outputs(
    classifier: Classifier, test: LabeledImages
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the logits, the familiarity, and the predictions of the antibodies if any exist."""
    memory = classifier.learned.memory or {}
    if "antibodies" not in memory or "owners" not in memory:
        outputs = classifier.compute_image_outputs(test.images)
        return outputs["logits"], outputs["familiarity"], None
    outputs = classifier.compute_image_outputs(test.images, ("logits", "familiarity", "features"))
    features = outputs["features"]
    matches = classify_features(
        features.reshape(len(features), -1),
        memory["antibodies"],
        memory["owners"],
        len(classifier.class_names),
    )
    return outputs["logits"], outputs["familiarity"], np.asarray(matches.classes)
