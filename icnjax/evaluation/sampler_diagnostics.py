"""Diagnostics of sample quality and of MCMC mixing."""

from collections.abc import Sequence

import jax
import numpy as np
from scipy.spatial.distance import cdist, pdist

_MAX_PAIRWISE_VECTOR_COUNT = 500


def compute_diversity(samples: Sequence[np.ndarray], real_examples: Sequence[np.ndarray]) -> float:
    """Compare the within-class spread of samples with that of real examples.

    Args:
        samples: For each class, vectors of shape (N, D). At most 500 are used.
        real_examples: For each class, vectors of shape (M, D). At most 500 are used.

    Returns:
        The mean pairwise Euclidean distance of the samples, divided by that of the real examples.
        A value far below 1 indicates mode collapse.
    """

    def sum_mean_distances(vectors_by_class: Sequence[np.ndarray]) -> float:
        return np.sum(
            [pdist(vectors[:_MAX_PAIRWISE_VECTOR_COUNT]).mean() for vectors in vectors_by_class]
        )

    return float(sum_mean_distances(samples) / sum_mean_distances(real_examples))


def compute_distance_to_real(
    samples: Sequence[np.ndarray], real_examples: Sequence[np.ndarray]
) -> float:
    """Compare the nearest-neighbor distance of samples with that of held-out real examples.

    Args:
        samples: For each class, vectors of shape (N, D).
        real_examples: For each class, vectors of shape (M, D). Those at even indices are the
            references, and those at odd indices are held out.

    Returns:
        The samples' mean distance to the nearest reference of their class, divided by that of the
        held-out examples. Samples from the real distribution give about 1.
    """
    references_by_class = [examples[::2] for examples in real_examples]
    held_out_by_class = [examples[1::2] for examples in real_examples]

    def sum_nearest_distances(vectors_by_class: Sequence[np.ndarray]) -> float:
        return sum(
            cdist(vectors, references).min(axis=1).mean()
            for vectors, references in zip(vectors_by_class, references_by_class, strict=True)
        )

    return float(sum_nearest_distances(samples) / sum_nearest_distances(held_out_by_class))


def compute_mixing_diagnostics(traces: np.ndarray) -> tuple[float, float]:
    """Compute the bulk effective sample size and split R-hat (Vehtari et al., 2021).

    Args:
        traces: Statistics of the chains, of shape (chains, classes, steps, statistics).

    Returns:
        The effective sample size of each class's worst statistic, summed over the classes because
        each has a separate density, and the largest R-hat.
    """
    from blackjax.diagnostics import ess_bulk, rhat  # Imported lazily, because it is slow.

    chain_axis, step_axis = 0, 2
    class_count = traces.shape[1]
    sample_sizes = jax.jit(ess_bulk, static_argnums=(1, 2))(traces, chain_axis, step_axis)
    r_hats = jax.jit(rhat, static_argnums=(1, 2))(traces, chain_axis, step_axis)
    total_sample_size = sample_sizes.reshape(class_count, -1).min(axis=1).sum()
    return float(total_sample_size), float(r_hats.max())
