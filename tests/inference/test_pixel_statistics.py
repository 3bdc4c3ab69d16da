import jax
import numpy as np
import pytest
from scipy import ndimage

from icnjax.inference import pixel_statistics

compute_statistics = jax.jit(pixel_statistics.compute_pixel_statistics)
ROWS, COLUMNS = np.mgrid[:32, :32]


def make_images():
    """Returns a smooth texture, vertical and diagonal stripes, a blank image and noise."""
    noise = np.random.default_rng(0).random((32, 32))
    texture = ndimage.gaussian_filter(noise, 1.5)
    stripes = [0.5 + 0.5 * np.sin(phase / 2) for phase in (COLUMNS, ROWS + COLUMNS)]
    planes = [(texture - texture.min()) / np.ptp(texture), *stripes, np.full((32, 32), 0.3), noise]
    return np.stack(planes).astype(np.float32)[..., None]


def test_compute_pixel_statistics_matches_known_values():
    images = make_images()
    statistics = compute_statistics(images)
    texture = images[0, ..., 0]
    expected_correlation = np.mean(
        [np.corrcoef(plane[1:].ravel(), plane[:-1].ravel())[0, 1] for plane in (texture, texture.T)]
    )
    assert statistics["correlation"][0] == pytest.approx(expected_correlation, abs=0.05)
    np.testing.assert_allclose(statistics["correlation"][3:], 0, atol=0.07)
    np.testing.assert_allclose(statistics["rectilinearity"][:4], [0, 1, -1, 0], atol=0.15)


def test_limit_familiarity_lowers_only_atypical_images_and_has_finite_gradient():
    bounds = {"correlation": np.array([0.4, 3]), "rectilinearity": np.array([-0.3, 0.3])}

    def compute_scores(images):
        scores = pixel_statistics.limit_familiarity(np.ones(5), images, bounds, threshold=0.9)
        return scores.sum(), scores

    gradients, scores = jax.jit(jax.grad(compute_scores, has_aux=True))(make_images())
    assert scores[0] == 1
    assert (scores[1:] < 0.9).all()
    assert np.isfinite(gradients).all()


def test_fit_bounds_include_rare_class_but_not_single_outlier():
    values = np.random.default_rng(0).normal(0.8, 0.03, 500)
    values[:5] = 0
    rare_class_labels, mixed_labels = np.arange(500) // 5, np.arange(500) % 2
    for fit_bounds in (
        pixel_statistics.fit_correlation_bounds,
        pixel_statistics.fit_rectilinearity_bounds,
    ):
        assert fit_bounds(values, rare_class_labels)[0] < 0
        lower_bound, upper_bound = fit_bounds(values, mixed_labels)
        assert 0.3 < lower_bound < values[5:].min() < values.max() < upper_bound
