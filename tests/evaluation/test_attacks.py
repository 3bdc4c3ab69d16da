import json

import foolbox
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import icnjax
from icnjax.cli.main import main
from icnjax.evaluation.attacks import Attack, make_fgsm_attack, make_pgd_attack, perturb_images

EPSILON = 0.1


@pytest.fixture(scope="module")
def classifier(trained_run_directory):
    return icnjax.load(trained_run_directory)


@pytest.fixture(scope="module")
def images(digit_arrays):
    return jnp.array(digit_arrays["test_images"] / 255)


@pytest.fixture(scope="module")
def labels(digit_arrays):
    return jnp.array(digit_arrays["test_labels"])


def run_attack(logits_fn, images, labels, attack, **options):
    @jax.jit
    def perturb(images, labels):
        return perturb_images(jax.random.key(0), logits_fn, images, labels, attack, **options)

    return jax.device_get(perturb(images, labels))


def run_foolbox_attack(foolbox_attack, classifier, images, labels):
    model = foolbox.JAXModel(classifier.logits, bounds=(0, 1), data_format="channels_last")
    _, adversarial_images, is_misclassified = foolbox_attack(
        model, images, labels, epsilons=EPSILON
    )
    return np.asarray(adversarial_images), np.asarray(is_misclassified)


def predict_labels(classifier, images):
    return np.asarray(classifier.logits(jnp.asarray(images))).argmax(axis=-1)


@pytest.mark.parametrize(("steps", "step_size"), [(1, 0.1), (8, 0.03)])
def test_perturb_images_matches_foolbox(classifier, images, labels, steps, step_size):
    foolbox_attack = foolbox.attacks.LinfPGD(
        abs_stepsize=step_size, steps=steps, random_start=False
    )
    expected_images, expected_misclassified = run_foolbox_attack(
        foolbox_attack, classifier, images, labels
    )
    attack = Attack(epsilon=EPSILON, steps=steps, step_size=step_size, restarts=0)
    result = run_attack(classifier.logits, images, labels, attack, slots=100)
    max_differences = np.abs(result.images - expected_images).max(axis=(1, 2, 3))
    assert (max_differences < 1e-5).mean() > 0.98
    assert (result.is_misclassified == expected_misclassified).mean() > 0.995
    assert 0.2 < result.is_misclassified.mean() < 0.9


@pytest.mark.parametrize("restarts", [0, 3])
def test_perturb_images_restarts_succeed_without_gradient_and_respect_bounds(restarts):
    def compute_step_logits(images):
        pixels = images[:, 0, 0, 0]
        return jnp.stack([0 * pixels, jnp.where(pixels > 0.97, 1.0, -1.0)], axis=-1)

    images = np.full((400, 1, 1, 1), 0.92, np.float32)
    labels = np.zeros(400, np.int32)
    attack = make_pgd_attack(EPSILON, steps=2, restarts=restarts)
    result = run_attack(compute_step_logits, images, labels, attack, stop_early=True)
    assert result.is_misclassified.mean() == pytest.approx(1 - 0.75**restarts, abs=0.06)
    assert (result.is_misclassified == (result.images.ravel() > 0.97)).all()
    assert result.images.min() >= 0.82 - 1e-6
    assert result.images.max() <= 1


def test_perturb_images_succeeds_when_softmax_saturates():
    def compute_large_logits(images):
        pixels = images[:, 0, 0]
        return 1e4 * jnp.concatenate([pixels, 1 - pixels], axis=-1)

    images = np.array([0.55, 0.7], np.float32).reshape(2, 1, 1, 1)
    labels = np.zeros(2, np.int32)
    result = run_attack(compute_large_logits, images, labels, make_fgsm_attack(EPSILON))
    assert result.is_misclassified.tolist() == [True, False]


def test_evaluate_transfer_matches_foolbox_in_both_directions(
    make_small_config, trained_run_directory, classifier, images, labels, tmp_path, capsys
):
    reversed_classes = "data.classes=9,8,7,6,5,4,3,2,1,0"
    icnjax.train(make_small_config("method=plain", reversed_classes), tmp_path)
    flags = [f"--workdir={trained_run_directory}", f"--transfer={tmp_path}", "--epsilon=1/10"]
    assert main(["evaluate", *flags, "--attack=fgsm"]) == 0
    results = json.loads(capsys.readouterr().out)["fgsm"]

    def assert_transfer_matches(transfer, source, source_labels, target, target_labels):
        adversarial_images, is_misclassified = run_foolbox_attack(
            foolbox.attacks.FGSM(), source, images, source_labels
        )
        fools_source = is_misclassified & (predict_labels(source, images) == source_labels)
        fools_both = fools_source & (predict_labels(target, adversarial_images) != target_labels)
        assert transfer["fool_source"] == pytest.approx(int(fools_source.sum()), abs=2)
        expected_resisted = float(1 - fools_both.sum() / fools_source.sum())
        assert transfer["resisted"] == pytest.approx(expected_resisted, abs=0.02)

    other_classifier, other_labels = icnjax.load(tmp_path), 9 - labels
    assert_transfer_matches(results["to_other"], classifier, labels, other_classifier, other_labels)
    assert_transfer_matches(
        results["from_other"], other_classifier, other_labels, classifier, labels
    )
    accuracy_drop = results["to_other"]["fool_source"] / len(labels)
    assert results["accuracy"] == pytest.approx(results["clean_accuracy"] - accuracy_drop)


def test_evaluate_reports_lower_accuracy_under_pgd_than_fgsm(trained_run_directory):
    results = icnjax.evaluate(
        trained_run_directory, attack=("fgsm", "pgd"), epsilon=EPSILON, limit=700
    )
    pgd, fgsm = results["pgd"], results["fgsm"]
    assert pgd["images"] == 700
    assert 0 < pgd["accuracy"] < fgsm["accuracy"] < fgsm["clean_accuracy"]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--attack=fsgm", "Did you mean 'fgsm'"),
        ("--attack=pgd --epsilon=8", "pixels in [0, 1]"),
        ("--attack=pgd --epsilon=1/0", "no number"),
        ("--attack=pgd --steps=0", "10,000"),
        ("--epsilon=0.1", "need an attack"),
        ("--attack=fgsm --transfer={other_run}", "same classes"),
    ],
)
def test_evaluate_rejects_invalid_attack_options(
    trained_run_directory, photos_run_directory, capsys, flags, expected_message
):
    arguments = [flag.format(other_run=photos_run_directory) for flag in flags.split()]
    assert main(["evaluate", f"--workdir={trained_run_directory}", *arguments]) == 2
    assert expected_message in capsys.readouterr().err
