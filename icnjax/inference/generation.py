"""Generating images from noise by maximizing a trained classifier's logits."""

import jax
import numpy as np

from icnjax.inference.classifier import Classifier, ClassifierState
from icnjax.methods.icn_loss import sample_reference_noise
from icnjax.methods.synthesis import make_chain_class_grid, synthesize_class_grid
from icnjax.samplers import Sampler, SearchResult, above

_CONCURRENT_CHAIN_COUNT = 64


def generate_samples(
    key: jax.Array, classifier: Classifier, sampler: Sampler, *, per_class: int, max_steps: int
) -> tuple[np.ndarray, float]:
    """Synthesize images of each class, until their logits exceed those of typical real images.

    Args:
        key: The random key of the initial noise and of the chains.
        classifier: A trained classifier. Its `learned.real_logit` is the stopping threshold.
        sampler: The sampler that updates the pixels.
        per_class: The number of images for each class.
        max_steps: The maximum number of steps of a chain.

    Returns:
        Float images in [0, 1], of shape (per_class, classes, H, W, C), and the fraction of them
        that exceeded the threshold.
    """
    grid_shape = make_chain_class_grid(classifier.network, per_class).shape

    @jax.jit
    def run_chains(key: jax.Array, state: ClassifierState) -> SearchResult:
        assert state.real_logit is not None
        noise_key, chain_key = jax.random.split(key)
        return synthesize_class_grid(
            jax.random.split(chain_key, grid_shape),
            classifier.network,
            state.variables,
            sample_reference_noise(noise_key, (*grid_shape, *classifier.image_shape)),
            sampler=sampler,
            stop=above(state.real_logit),
            max_steps=max_steps,
            slots=_CONCURRENT_CHAIN_COUNT,
        )

    result = jax.device_get(run_chains(key, classifier.learned))
    success_fraction = float(np.mean(result.value > classifier.learned.real_logit))
    return result.position, success_fraction
