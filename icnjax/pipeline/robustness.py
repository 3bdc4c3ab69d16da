"""Adversarial evaluation for `icnjax.evaluate`: accuracy under attack, and attack transfer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from icnjax import devices
from icnjax.checks import check_integer
from icnjax.data import LabeledImages
from icnjax.data.splits import select_balanced_indices
from icnjax.errors import UsageError, get_by_name
from icnjax.evaluation.attacks import Attack, make_fgsm_attack, make_pgd_attack, perturb_images
from icnjax.inference.classifier import Classifier, ClassifierState
from icnjax.memory import get_device_batch_size
from icnjax.ops.dtypes import convert_to_float
from icnjax.storage.files import JsonObject

_GRAYSCALE_EPSILON = 0.125
_COLOR_EPSILON = 8 / 255
_MAX_STEPS = 10_000
_MAX_RESTARTS = 1000
_MAX_SLOTS = 64
_CHAINS_PER_SLOT = 8

type _AttackFunction = Callable[[ClassifierState, jax.Array, np.ndarray, np.ndarray], jax.Array]
"""Maps a classifier's state, a key, images and labels to adversarial images."""


class AttackSuccess(NamedTuple):
    """Which adversarial images are misclassified.

    Attributes:
        fools_source: Booleans of shape (N,), for the classifier that was attacked.
        fools_target: Booleans of shape (N,) for a second classifier, or None without one.
    """

    fools_source: np.ndarray
    fools_target: np.ndarray | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RobustnessEvaluator:
    """Attacks a classifier. The options are checked on construction, before any image is read.

    Attributes:
        classifier: The classifier to attack.
        transfer_classifier: A second classifier for the two-way transfer experiment of the ICN
            paper (Jin, Lazarow and Tu, 2017), or None.
        attack_names: Any of `fgsm` and `pgd`.
        epsilon: The L-infinity bound on pixels in [0, 1]. None selects 8/255 for color images
            and 0.125 for grayscale images.
        steps: The number of PGD steps, in [1, 10,000].
        restarts: The number of PGD restarts, in [0, 1,000].
        limit: The maximum number of images to attack, or None for all.

    Raises:
        UsageError: If an option is out of range, or the two classifiers are incompatible.
    """

    classifier: Classifier
    transfer_classifier: Classifier | None
    attack_names: Sequence[str]
    epsilon: float | None
    steps: int
    restarts: int
    limit: int | None

    def __post_init__(self) -> None:
        check_integer("steps", self.steps, 1, _MAX_STEPS)
        check_integer("restarts", self.restarts, 0, _MAX_RESTARTS)
        if self.epsilon is not None and not 0 < self.epsilon <= 1:
            raise UsageError(
                f"epsilon must be in (0, 1], got {self.epsilon:g}. It applies to pixels in "
                "[0, 1], so 8 of 255 intensity levels are 0.0314."
            )
        if self.limit is not None and self.limit < 1:
            raise UsageError(f"limit must be at least 1 image, got {self.limit}.")
        if self.transfer_classifier is not None:
            _check_transfer_compatibility(self.classifier, self.transfer_classifier)
        self._build_attacks()  # rejects an unknown name

    def _build_attacks(self) -> dict[str, Attack]:
        epsilon = self.epsilon
        if epsilon is None:
            is_color = self.classifier.image_shape[-1] == 3
            epsilon = _COLOR_EPSILON if is_color else _GRAYSCALE_EPSILON
        attacks = {
            "fgsm": make_fgsm_attack(epsilon),
            "pgd": make_pgd_attack(epsilon, self.steps, self.restarts),
        }
        return {name: get_by_name("attack", name, attacks) for name in self.attack_names}

    def evaluate(self, test: LabeledImages, is_correct: np.ndarray) -> dict[str, JsonObject]:
        """Run each attack on a class-balanced subset of at most `limit` test images.

        Args:
            test: The test images, with labels that index the classifier's `class_names`.
            is_correct: Booleans of shape (N,): which of them the classifier predicts correctly.

        Returns:
            For each attack name: the attack's settings, `images`, `clean_accuracy` and
            `accuracy`. With a transfer classifier, also `to_other` and `from_other`.
        """
        indices = np.sort(select_balanced_indices(test.labels, self.limit or len(is_correct)))
        subset, is_subset_correct = test.select(indices), is_correct[indices]
        return {
            name: self._evaluate_attack(attack, subset, is_subset_correct)
            for name, attack in self._build_attacks().items()
        }

    def _evaluate_attack(
        self, attack: Attack, test: LabeledImages, is_correct: np.ndarray
    ) -> JsonObject:
        image_count = len(test.labels)
        success = _attack_correct_images(
            self.classifier, test, is_correct, attack, self.transfer_classifier
        )
        results = {
            **attack._asdict(),
            "images": image_count,
            "clean_accuracy": float(is_correct.mean()),
            "accuracy": int(np.count_nonzero(~success.fools_source)) / image_count,
        }
        if self.transfer_classifier is not None:
            transfer_test = test.remap_labels(self.transfer_classifier.class_names)
            outputs = self.transfer_classifier.compute_image_outputs(transfer_test.images)
            reverse_success = _attack_correct_images(
                self.transfer_classifier,
                transfer_test,
                outputs["logits"].argmax(-1) == transfer_test.labels,
                attack,
                self.classifier,
            )
            results["to_other"] = _summarize_transfer(success)
            results["from_other"] = _summarize_transfer(reverse_success)
        return results


def _check_transfer_compatibility(source: Classifier, target: Classifier) -> None:
    has_same_classes = set(source.class_names) == set(target.class_names)
    if not has_same_classes or source.preprocessor != target.preprocessor:
        raise UsageError("transfer needs two runs with the same classes and image shape.")


def _attack_correct_images(
    source: Classifier,
    test: LabeledImages,
    is_correct: np.ndarray,
    attack: Attack,
    target: Classifier | None,
) -> AttackSuccess:
    """Attack only the images that `source` predicts correctly: the others are errors already."""
    if not is_correct.any():
        empty = np.zeros(0, bool)
        return AttackSuccess(fools_source=empty, fools_target=None if target is None else empty)
    return compute_attack_success(source, test.select(np.flatnonzero(is_correct)), attack, target)


def _summarize_transfer(success: AttackSuccess) -> JsonObject:
    assert success.fools_target is not None
    source_count = int(np.count_nonzero(success.fools_source))
    both_count = int(np.count_nonzero(success.fools_source & success.fools_target))
    return {
        "fool_source": source_count,
        "fool_both": both_count,
        "resisted": 1 - both_count / source_count if source_count else None,
    }


def compute_attack_success(
    source: Classifier, test: LabeledImages, attack: Attack, target: Classifier | None = None
) -> AttackSuccess:
    """Generate adversarial images against one classifier, and classify them.

    Args:
        source: The classifier whose gradients the attack uses.
        test: At least one image, with labels that index the `class_names` of `source`.
        attack: The attack settings.
        target: A second classifier that is evaluated on the same adversarial images, or None.

    Returns:
        Which adversarial images each classifier misclassifies.
    """
    image_count = len(test.labels)
    slots = min(get_device_batch_size(source.image_shape), _MAX_SLOTS)
    batch_size = min(_CHAINS_PER_SLOT * slots * devices.get_device_count(), image_count)
    # An image that stops just past the source's decision boundary is too weak a test of a target.
    stop_early = target is None and attack.steps > 1
    attack_batch = _build_attack_function(source, attack, slots, stop_early)

    source_errors, target_errors = [], []
    for start in range(0, image_count, batch_size):
        indices = np.arange(start, min(start + batch_size, image_count))
        batch = test.select(np.resize(indices, batch_size))  # pads the last batch by repetition
        images = attack_batch(
            source.learned, jax.random.key(start), np.asarray(batch.images), batch.labels
        )
        adversarial_batch = batch._replace(images=np.asarray(images))
        source_errors.append(_find_misclassified(source, adversarial_batch)[: len(indices)])
        if target is not None:
            target_errors.append(_find_misclassified(target, adversarial_batch)[: len(indices)])
    return AttackSuccess(
        fools_source=np.concatenate(source_errors),
        fools_target=None if target is None else np.concatenate(target_errors),
    )


def _find_misclassified(classifier: Classifier, batch: LabeledImages) -> np.ndarray:
    """Return a mask of the errors. Classes are compared by name, since their order may differ."""
    logits = classifier.compute_image_outputs(batch.images)["logits"]
    predicted_names = np.take(classifier.class_names, logits.argmax(-1))
    return predicted_names != np.take(batch.class_names, batch.labels)


def _build_attack_function(
    classifier: Classifier, attack: Attack, slots: int, stop_early: bool
) -> _AttackFunction:
    """Return a compiled attack that splits each batch across the devices."""

    @devices.parallelize
    def attack_batch(
        state: ClassifierState, key: jax.Array, images: jax.Array, labels: jax.Array
    ) -> jax.Array:
        device_images, device_labels = devices.share((images, labels))
        adversarial_images, _ = perturb_images(
            devices.derive_device_key(key),
            lambda inputs: classifier.apply(state, inputs).logits,
            convert_to_float(device_images),
            device_labels,
            attack,
            stop_early=stop_early,
            slots=slots,
        )
        return devices.gather(adversarial_images, len(images))

    return attack_batch
