import numpy as np

import icnjax
from icnjax.data import LabeledImages
from icnjax.inference.familiarity import estimate_familiarity_threshold, fit_pixel_bounds


def generate_blank_and_noise_images(image_shape):
    rng = np.random.default_rng(0)
    gray_images = np.linspace(0, 1, 9)[:, None, None, None] * np.ones(image_shape)
    color_images = rng.random((9, 1, 1, image_shape[-1])) * np.ones(image_shape)
    noise = [rng.random((9, *image_shape)), rng.normal(0.5, 0.2, (9, *image_shape))]
    return icnjax.ops.convert_to_uint8(np.concatenate([gray_images, color_images, *noise]))


def compute_familiar_fraction(classifier, images):
    scores = classifier.compute_image_outputs(images)["familiarity"]
    return np.mean(scores >= classifier.familiar_from)


def test_train_without_held_out_images_accepts_test_images(trained_run_directory, digit_arrays):
    classifier = icnjax.load(trained_run_directory)
    assert compute_familiar_fraction(classifier, digit_arrays["test_images"]) >= 0.9
    assert compute_familiar_fraction(classifier, generate_blank_and_noise_images((8, 8, 1))) == 0


def test_estimate_familiarity_threshold_accepts_test_images_by_feature_similarity(
    trained_run_directory, digit_arrays
):
    train = icnjax.data.load("digits", train_size=200).train
    classifier = icnjax.load(trained_run_directory)
    classifier = classifier.fit_reference(classifier.learned.variables, train, anchored=False)
    classifier = classifier.replace_state(
        familiar_from=np.float32(estimate_familiarity_threshold(classifier, train))
    )
    assert compute_familiar_fraction(classifier, digit_arrays["test_images"]) >= 0.9
    assert compute_familiar_fraction(classifier, 255 - digit_arrays["test_images"]) < 0.1


def test_photo_classifier_rejects_blank_and_noise_images(photos_run_directory):
    classifier = icnjax.load(photos_run_directory)
    assert compute_familiar_fraction(classifier, generate_blank_and_noise_images((16, 16, 3))) == 0


def test_fit_pixel_bounds_skips_images_without_spatial_extent():
    points = LabeledImages(np.zeros((4, 1, 1, 2), np.float32), np.arange(4) % 2, ("a", "b"))
    assert fit_pixel_bounds(points, tests_orientation=True) is None
