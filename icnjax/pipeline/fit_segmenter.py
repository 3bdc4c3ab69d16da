"""The pipeline of a segmentation run: storage and held-out evaluation."""

import numpy as np

from icnjax import cluster
from icnjax.data import LabeledImages
from icnjax.data.segmentation.dataset import compute_class_frequencies
from icnjax.inference.classifier import ClassifierState
from icnjax.inference.segmenter import Segmenter
from icnjax.methods.base import REPORT_MASK_COUNT
from icnjax.pipeline.fit import EvaluationResult, MethodMemory, TrainingPipeline
from icnjax.storage.files import JsonObject
from icnjax.storage.run_directory import CLASSIFIER_FILE, HELD_OUT_RESULTS_FILE, TEST_RESULTS_FILE
from icnjax.tasks import Variables
from icnjax.training.trainer import Trainer

_RESULTS_FILES = {"validation": HELD_OUT_RESULTS_FILE, "test": TEST_RESULTS_FILE}


class SegmenterPipeline(TrainingPipeline):
    """Trains a segmentation network, and evaluates it on the validation and test splits."""

    def _store_and_evaluate(
        self, trainer: Trainer, variables: Variables, memory: MethodMemory | None
    ) -> EvaluationResult:
        arrays = ClassifierState(variables=variables, memory=memory).to_arrays()
        cluster.run_on_primary(self.directory.write_arrays, CLASSIFIER_FILE, arrays)

        assert self.dataset.label_map is not None
        segmenter = Segmenter(
            network=self.network,
            variables=variables,
            label_map=self.dataset.label_map,
            preprocessor=self.dataset.preprocessor,
            image_size=self.config.data.image_size,
            flip=self.config.views.flip,
        )
        metrics: JsonObject = {"test_map": None, "test_accuracy": None, "validation_map": None}
        for split_name, results_file in _RESULTS_FILES.items():
            split = self.dataset.splits[split_name]
            if split is not None:
                for name, value in self._evaluate_split(segmenter, split, results_file).items():
                    metrics[f"{split_name}_{name}"] = value
        return EvaluationResult(metrics=metrics, durations={})

    def _evaluate_split(
        self, segmenter: Segmenter, split: LabeledImages, results_file: str
    ) -> JsonObject:
        """Write the masks that the report shows to `results_file`, and return metrics."""
        pixel_counts = segmenter.count_pixels(split)
        examples = split.select(np.arange(min(len(split.labels), REPORT_MASK_COUNT)))
        predicted_masks = [segmenter.predict_labels(image, scale=1) for image in examples.images]
        arrays = {
            "images": examples.images,
            "labels": examples.labels,
            "predicted": np.stack(predicted_masks),
            "curves": pixel_counts.compute_precision_curves(),
        }
        cluster.run_on_primary(self.directory.write_arrays, results_file, arrays)
        return {
            **pixel_counts.compute_metrics(),
            "classes": pixel_counts.compute_class_metrics(split.class_names),
        }

    def _compute_baseline_accuracy(self) -> float:
        return compute_class_frequencies(self.dataset.train).max()
