"""The pipeline of a classification run: calibration, storage and held-out evaluation."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from icnjax import cluster
from icnjax.data import Dataset, LabeledImages
from icnjax.data.splits import (
    TRAIN_ONLY,
    assign_stratified_folds,
    get_group_ids,
    resample_held_out_indices,
)
from icnjax.errors import format_list
from icnjax.evaluation.batching import SliceableArray
from icnjax.evaluation.metrics import compute_classification_metrics, compute_wilson_interval
from icnjax.inference.classifier import Classifier, ClassifierState
from icnjax.inference.familiarity import estimate_familiarity_threshold, fit_pixel_bounds
from icnjax.pipeline.builders import build_inference_augmentation, get_data_seed
from icnjax.pipeline.fit import EvaluationResult, MethodMemory, TrainingPipeline
from icnjax.storage.files import JsonObject
from icnjax.storage.run_directory import (
    CLASSIFIER_FILE,
    HELD_OUT_RESULTS_FILE,
    TEST_RESULTS_FILE,
    History,
)
from icnjax.tasks import Variables
from icnjax.training.artifacts import collect_prediction_arrays
from icnjax.training.cross_validation import cross_validate
from icnjax.training.trainer import Trainer


class _HeldOutOutputs(NamedTuple):
    """Outputs for images that the network which produced them was not trained on."""

    split: LabeledImages
    logits: np.ndarray
    familiarity: np.ndarray
    durations: dict[str, float]


class ClassifierPipeline(TrainingPipeline):
    """Trains a classifier, calibrates it on held-out images, and evaluates it on the test split.

    The held-out images are the validation split or, if there is none and `data.folds` is set,
    the folds of a cross-validation.
    """

    @functools.cached_property
    def _initial_classifier(self) -> Classifier:
        """The classifier before training, with the pretrained variables if there are any."""
        state = ClassifierState(
            variables=self.trainer.pretrained_variables or {}, real_logit=np.float32(0)
        )
        return Classifier(
            network=self.network,
            views=build_inference_augmentation(self.config),
            learned=state,
            class_names=self.dataset.train.class_names,
            image_shape=self.dataset.train.images.shape[1:],
        )

    @functools.cached_property
    def _cached_dataset(self) -> Dataset:
        """The dataset, with features for its training and validation images if those are fixed.

        A frozen backbone has to run only once per image. Otherwise this is `dataset` itself.
        """
        if not self.network.is_frozen(self._initial_classifier.learned.variables):
            return self.dataset
        train, validation = self.dataset.train, self.dataset.validation
        self.progress_reporter.log(f"Extracting the features of {len(train.labels):,} images.")
        return Dataset(
            train=self._extract_features(train),
            validation=None if validation is None else self._extract_features(validation),
            test=self.dataset.test,
        )

    def _extract_features(self, split: LabeledImages) -> LabeledImages:
        outputs = self._initial_classifier.compute_image_outputs(split.images, ("features",))
        return split._replace(images=outputs["features"])

    def _compute_cached_outputs(
        self, classifier: Classifier, inputs: SliceableArray
    ) -> dict[str, np.ndarray]:
        """Return the logits and the familiarity for the `images` of a `_cached_dataset` split."""
        if self._cached_dataset is self.dataset:
            return classifier.compute_image_outputs(inputs)
        return classifier.compute_feature_outputs(inputs)

    @functools.cached_property
    def _fold_indices(self) -> np.ndarray:
        """The fold of each training image, or `TRAIN_ONLY` for one that is never held out."""
        train, fold_count = self.dataset.train, self.config.data.folds
        if fold_count == 0 or self.dataset.validation is not None:
            return np.full(len(train.labels), TRAIN_ONLY)
        fold_fractions = [1] * fold_count
        return assign_stratified_folds(
            train.labels, get_group_ids(train.images), fold_fractions, get_data_seed(self.config)
        )

    def _prepare_trainer(self) -> Trainer:
        # Calibration needs the features in any case, so their extraction is always timed here.
        cached_dataset = self._cached_dataset
        if self.method.needs_pixels:
            return self.trainer
        return self.trainer.with_data(cached_dataset.train, cached_dataset.validation)

    def _store_and_evaluate(
        self, trainer: Trainer, variables: Variables, memory: MethodMemory | None
    ) -> EvaluationResult:
        classifier = self._build_classifier(variables, self._cached_dataset.train)
        classifier = classifier.replace_state(memory=memory)

        held_out_metrics: JsonObject = {}
        durations: dict[str, float] = {}
        held_out = self._compute_held_out_outputs(classifier, trainer)
        if held_out is not None:
            classifier = classifier.calibrate(
                held_out.logits, held_out.familiarity, held_out.split.labels
            )
            held_out_metrics = self._evaluate_held_out(classifier, held_out)
            durations = held_out.durations
        elif self._cached_dataset is self.dataset:
            threshold = estimate_familiarity_threshold(classifier, self.dataset.train)
            classifier = classifier.replace_state(familiar_from=np.float32(threshold))
        else:  # A frozen backbone is not fitted to the reference images, so leave-one-out is valid.
            classifier = classifier.replace_state(
                familiar_from=np.float32(classifier.familiar_from)
            )

        # Pretrained features and anchored logits detect other subjects without the test of edge
        # orientations, which would only add false rejections.
        has_weak_score = (
            classifier.learned.reference is not None and not self.trainer.pretrained_variables
        )
        pixel_bounds = fit_pixel_bounds(self.dataset.train, tests_orientation=has_weak_score)
        classifier = classifier.replace_state(pixel_bounds=pixel_bounds)

        arrays = classifier.learned.to_arrays()
        cluster.run_on_primary(self.directory.write_arrays, CLASSIFIER_FILE, arrays)
        metrics = self._evaluate_test_split(classifier) | held_out_metrics
        return EvaluationResult(metrics=metrics, durations=durations)

    def _build_classifier(self, variables: Variables, train: LabeledImages) -> Classifier:
        """Return the uncalibrated classifier with `variables`, which were trained on `train`."""
        # Pretrained features detect out-of-distribution images far better than a new head's logits.
        is_anchored = (
            self.method.anchors_logits(self.network.task) and not self.trainer.pretrained_variables
        )
        return self._initial_classifier.fit_reference(variables, train, anchored=is_anchored)

    def _compute_held_out_outputs(
        self, classifier: Classifier, trainer: Trainer
    ) -> _HeldOutOutputs | None:
        """Return outputs for the validation split or the folds, or None if there is neither."""
        validation, cached_validation = self.dataset.validation, self._cached_dataset.validation
        if validation is not None and cached_validation is not None:
            outputs = self._compute_cached_outputs(classifier, cached_validation.images)
            return _HeldOutOutputs(
                split=validation,
                logits=outputs["logits"],
                familiarity=outputs["familiarity"],
                durations={},
            )
        if (self._fold_indices == TRAIN_ONLY).all():
            return None
        results = cross_validate(
            self.directory,
            self.progress_reporter,
            self._fold_indices,
            self.config.rounds,
            functools.partial(self._evaluate_fold, trainer),
        )
        return _HeldOutOutputs(
            split=self.dataset.train.select(results["rows"]),
            logits=results["logits"],
            familiarity=results["familiarity"],
            durations={name: float(results[name].sum()) for name in ("seconds", "compile_seconds")},
        )

    def _evaluate_fold(
        self, trainer: Trainer, is_held_out: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Train without the held-out images, and return their logits and familiarity."""
        train = self._cached_dataset.train
        indices = resample_held_out_indices(train.labels, is_held_out)
        checkpoint = trainer.with_data(trainer.train_split.select(indices), None).train_in_memory()
        classifier = self._build_classifier(checkpoint.state.variables, train.select(indices))
        outputs = self._compute_cached_outputs(classifier, train.images[is_held_out])
        return outputs["logits"], outputs["familiarity"]

    def _evaluate_held_out(self, classifier: Classifier, held_out: _HeldOutOutputs) -> JsonObject:
        metrics = self._evaluate_split(
            classifier, held_out.split, held_out.logits, HELD_OUT_RESULTS_FILE
        )
        image_count = len(held_out.logits)
        if self.dataset.validation is not None:
            return {"held_out": {"by": "validation", "images": image_count, **metrics}}
        return {
            "held_out": {"by": "cross-validation", "images": image_count, **metrics},
            "validation_accuracy": metrics["accuracy"],
        }

    def _evaluate_test_split(self, classifier: Classifier) -> JsonObject:
        """Make the only use of the test split, after all learned state has been stored."""
        test = self.dataset.test
        if test is None:
            return {"test_accuracy": None, "test_loss": None}
        logits = classifier.compute_image_outputs(test.images)["logits"]
        metrics = self._evaluate_split(classifier, test, logits, TEST_RESULTS_FILE)
        return {f"test_{name}": value for name, value in metrics.items()}

    def _evaluate_split(
        self, classifier: Classifier, split: LabeledImages, logits: np.ndarray, results_file: str
    ) -> JsonObject:
        """Write the predictions that the report shows to `results_file`, and return metrics."""
        calibrated_logits = logits / (classifier.learned.temperature or 1)
        arrays = jax.device_get(collect_prediction_arrays(split, calibrated_logits))
        cluster.run_on_primary(self.directory.write_arrays, results_file, arrays)

        metrics = compute_classification_metrics(logits, split.labels)
        if self.dataset.image_index is None:
            trial_count = len(logits)
        else:  # the images of one group are not independent trials
            trial_count = len(set(get_group_ids(split.images)))
        return {**metrics, "interval": compute_wilson_interval(metrics["accuracy"], trial_count)}

    def _compute_baseline_accuracy(self) -> float:
        class_counts = np.bincount(self.dataset.train.labels)
        if self.config.train.balance:
            return 1 / len(class_counts)
        return class_counts.max() / class_counts.sum()

    def _collect_warnings(self, history: History, kept_round: int, step_scale: float) -> list[str]:
        warnings = super()._collect_warnings(history, kept_round, step_scale)
        if self.config.data.folds == 0:
            return warnings
        train, validation = self.dataset.train, self.dataset.validation
        if validation is None:
            held_out_labels = set(train.labels[self._fold_indices != TRAIN_ONLY])
        else:
            held_out_labels = set(validation.labels)
        unvalidated_classes = [
            name for label, name in enumerate(train.class_names) if label not in held_out_labels
        ]
        if unvalidated_classes:
            warnings.append(
                f"No image of {format_list(unvalidated_classes)} was held out, so the accuracy "
                "and the calibration exclude those classes. A class needs at least two images "
                "from different groups."
            )
        return warnings
