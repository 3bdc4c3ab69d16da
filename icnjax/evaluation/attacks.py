"""FGSM and PGD attacks under the L-infinity norm, implemented with `samplers.search`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from icnjax.samplers import above, from_optax, never, search


# Format 1: the field names are JSON keys in the results of `icnjax.evaluate`.
class Attack(NamedTuple):
    """The settings of a projected sign-gradient attack.

    Attributes:
        epsilon: The maximum change of a pixel in [0, 1].
        steps: The number of gradient steps in each attempt.
        step_size: The change of a pixel in one step.
        restarts: The number of additional attempts from random perturbations. The first attempt
            starts at the clean image.
    """

    epsilon: float
    steps: int
    step_size: float
    restarts: int


class AttackResult(NamedTuple):
    """The result of `perturb_images`.

    Attributes:
        images: The adversarial images, of shape (N, H, W, C).
        is_misclassified: Whether each is misclassified, of shape (N,).
    """

    images: jax.Array
    is_misclassified: jax.Array


class _BoundedImage(NamedTuple):
    """A search position. The bounds have zero gradient, so the sampler leaves them unchanged."""

    image: jax.Array
    lower_bound: jax.Array
    upper_bound: jax.Array


def make_fgsm_attack(epsilon: float) -> Attack:
    """Configure the fast gradient sign method (Goodfellow, Shlens and Szegedy, 2015).

    Args:
        epsilon: The maximum change of a pixel in [0, 1].

    Returns:
        An attack with one step of size `epsilon`.
    """
    return Attack(epsilon=epsilon, steps=1, step_size=epsilon, restarts=0)


def make_pgd_attack(epsilon: float, steps: int, restarts: int) -> Attack:
    """Configure projected gradient descent (Madry et al., 2018).

    Args:
        epsilon: The maximum change of a pixel in [0, 1].
        steps: The number of gradient steps in each attempt.
        restarts: The number of additional attempts from random perturbations.

    Returns:
        An attack whose steps add up to 1.25 times the diameter of the epsilon ball.
    """
    return Attack(epsilon=epsilon, steps=steps, step_size=2.5 * epsilon / steps, restarts=restarts)


def perturb_images(
    key: jax.Array,
    logits_fn: Callable[[jax.Array], jax.Array],
    images: jax.Array,
    labels: jax.Array,
    attack: Attack,
    *,
    stop_early: bool = False,
    slots: int | None = None,
) -> AttackResult:
    """Search for an untargeted adversarial example of each image.

    Args:
        key: The random key of the restarts.
        logits_fn: Maps a batch of images to logits of shape (N, classes).
        images: Float images in [0, 1], of shape (N, H, W, C).
        labels: Their class indices, of shape (N,).
        attack: The attack's settings.
        stop_early: Whether an image stops changing once it is misclassified, which saves most of
            the computation.
        slots: The maximum number of images that are attacked concurrently. None means all.

    Returns:
        For each image, the attempt with the largest margin of an incorrect class, and whether it
        is misclassified.
    """
    lower_bounds = (images - attack.epsilon).clip(0, 1)
    upper_bounds = (images + attack.epsilon).clip(0, 1)

    def compute_margin(position: _BoundedImage, label: jax.Array) -> jax.Array:
        logits = logits_fn(position.image[None]).squeeze(axis=0)
        return _compute_attack_margin(logits, label)

    def run_attempt(
        attempt_index: jax.Array, best: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        best_images, best_margins = best
        noise = jax.random.uniform(jax.random.fold_in(key, attempt_index), images.shape, minval=-1)
        noise_scale = jnp.where(attempt_index > 0, attack.epsilon, 0)
        initial_images = images + noise_scale * noise
        if stop_early:
            initial_images = _select_images(best_margins > 0, best_images, initial_images)
        result = search(
            compute_margin,
            _BoundedImage(initial_images, lower_bounds, upper_bounds),
            from_optax(optax.sign_sgd(attack.step_size)),
            above(0.0) if stop_early else never,
            project=_project_into_bounds,
            keys=jax.random.split(key, len(images)),
            max_steps=attack.steps,
            conditions=labels,
            slots=slots,
        )
        is_improved = result.value > best_margins
        best_images = _select_images(is_improved, result.position.image, best_images)
        return best_images, jnp.fmax(result.value, best_margins)

    initial_margins = jnp.full(len(images), -jnp.inf)
    adversarial_images, margins = lax.fori_loop(
        0, attack.restarts + 1, run_attempt, (images, initial_margins)
    )
    return AttackResult(images=adversarial_images, is_misclassified=margins > 0)


def _compute_attack_margin(logits: jax.Array, label: jax.Array) -> jax.Array:
    """Return the top incorrect logit minus the true one, with cross-entropy's gradient direction.

    The gradient of cross-entropy underflows for a confident prediction, which would be measured
    as robustness. The gradient of the incorrect classes' log odds differs from it only by a
    positive factor, and does not underflow.
    """
    incorrect_logits = jnp.where(jnp.arange(len(logits)) == label, -jnp.inf, logits)
    log_odds = jax.nn.logsumexp(incorrect_logits) - logits[label]
    margin = incorrect_logits.max() - logits[label]
    return lax.stop_gradient(margin) + (log_odds - lax.stop_gradient(log_odds))


def _project_into_bounds(position: _BoundedImage) -> _BoundedImage:
    image = jnp.clip(position.image, position.lower_bound, position.upper_bound)
    return position._replace(image=image)


def _select_images(mask: jax.Array, true_images: jax.Array, false_images: jax.Array) -> jax.Array:
    return jnp.where(mask[:, None, None, None], true_images, false_images)
