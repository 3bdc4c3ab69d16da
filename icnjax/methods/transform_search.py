"""The adversarial search over transform parameters of Saberi and Faghih (2020)."""

import math
from collections.abc import Callable, Mapping

import chex
import jax
import jax.numpy as jnp
import optax

from icnjax.checks import check_integer, check_number
from icnjax.errors import UsageError, build_unknown_name_error
from icnjax.methods.synthesis import LogitsFunction
from icnjax.ops.operations import Operation, Parameters, Transform
from icnjax.ops.warps import resample
from icnjax.samplers import Sampler, from_optax, polyak, search
from icnjax.samplers.tracing import call_without_gradient
from icnjax.tasks.segmentation_losses import compute_pixel_cross_entropy

DEFAULT_EDGE = "black"
DEFAULT_ALPHA = 0.5
DEFAULT_SPREAD = 1.0
DEFAULT_MAX_STEPS = 1
DEFAULT_STEP_SIZE = 0.5
_EDGE_MODES = ("black", "mirror")


def build_transform(method_name: str, operations: Mapping[str, Operation], edge: str) -> Transform:
    """Build the transform of a method, after checking its `operations` and `edge` settings.

    Args:
        method_name: The name of the method, for error messages.
        operations: Operations by name.
        edge: `black` or `mirror`.

    Returns:
        The transform.

    Raises:
        UsageError: If `operations` is not a mapping of operations, or `edge` is unknown.
    """
    if not isinstance(operations, Mapping) or not all(
        isinstance(operation, Operation) for operation in operations.values()
    ):
        raise UsageError(
            f"{method_name}.operations must map names to operations, such as "
            f"{{'affine': ops.operations.affine()}}, got {operations!r}."
        )
    if edge not in _EDGE_MODES:
        raise build_unknown_name_error(f"{method_name}.edge", edge, _EDGE_MODES)
    return Transform(operations, edge)


def sample_initial_parameters(
    key: jax.Array, transform: Transform, count: int, spread: float
) -> Parameters:
    """Sample the parameters at which a search starts.

    Args:
        key: A random key.
        transform: The transform whose parameters to sample.
        count: The number of images.
        spread: The fraction of the bounds to use, in [0, 1].

    Returns:
        Parameters that are uniform in [-`spread`, `spread`], by operation name.
    """
    return jax.tree.map(lambda leaf: spread * leaf, transform.draw(key, count))


def compute_margins(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Compute by how much the logit of each label exceeds that of the top incorrect class.

    Args:
        logits: Floats (N, classes).
        labels: Integers (N,).

    Returns:
        The margins (N,), which are negative for misclassified rows, and the top incorrect classes.
    """
    is_label = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    top_incorrect_classes = jnp.where(is_label, -jnp.inf, logits).argmax(-1)
    # The gradient of `max` divides by the number of logits that equal the maximum. That is 0, and
    # the gradient NaN, if XLA recomputes the logits in another fusion with different rounding.
    is_top_incorrect = jax.nn.one_hot(top_incorrect_classes, logits.shape[-1], dtype=bool)
    margins = logits.sum(-1, where=is_label) - logits.sum(-1, where=is_top_incorrect)
    return margins, top_incorrect_classes


def find_hard_transforms(
    key: jax.Array,
    logits_fn: LogitsFunction,
    transform: Transform,
    images: jax.Array,
    labels: jax.Array,
    *,
    initial_parameters: Parameters | None = None,
    spread: float = DEFAULT_SPREAD,
    alpha: float = DEFAULT_ALPHA,
    max_steps: int = DEFAULT_MAX_STEPS,
    step_size: float = DEFAULT_STEP_SIZE,
) -> Parameters:
    """Find, for each image, transform parameters that move it to the decision boundary.

    This is the search of self-competitive networks (Saberi and Faghih, 2020). It optimizes the
    parameters until the logit margin between the label and the top incorrect class is
    `log((1 - alpha) / alpha)`. An image whose margin is already smaller moves back towards its
    class, which protects its label. `transform.apply(key, images, parameters)` gives the images.

    The result is a constant for differentiation, so a loss may call this function with a
    `logits_fn` that closes over the parameters being differentiated.

    Args:
        key: A random key, for the initial parameters and for operations that add noise.
        logits_fn: Maps images (B, H, W, C) to logits (B, classes) for any B. It is differentiated
            and vectorized, so it must be pure and treat each image independently: use inference
            mode for BatchNorm and dropout.
        transform: The label-preserving operations to search.
        images: Floats (N, H, W, C) in [0, 1].
        labels: Integers (N,) in [0, classes).
        initial_parameters: Where the search starts, in the layout of the result. None samples them.
        spread: Sampled initial parameters are uniform in [-`spread`, `spread`]. It lies in [0, 1],
            and 0 starts at the original images.
        alpha: The target probability of the top incorrect class, relative to it and the label. It
            is a Python number in (0, 1), and 0.5 is the decision boundary.
        max_steps: The number of gradient steps.
        step_size: The largest root-mean-square change of an operation's parameters per step.

    Returns:
        Parameters in [-1, 1] by operation name, each of shape (N, *operation.shape).

    Raises:
        AssertionError: If an array, or the output of `logits_fn`, has the wrong shape or dtype.
        UsageError: If a setting is out of range.
    """
    chex.assert_rank(images, 4)
    chex.assert_shape(labels, (len(images),))
    chex.assert_type([images, labels], [float, int])
    check_number("spread", spread, 0, 1)
    check_number("alpha", alpha, 0, 1, exclude_minimum=True, exclude_maximum=True)
    check_integer("max_steps", max_steps, 0)
    check_number("step_size", step_size, 0, exclude_minimum=True)
    if initial_parameters is None:
        initial_key, key = jax.random.split(key)
        initial_parameters = sample_initial_parameters(initial_key, transform, len(images), spread)
    target_margin = math.log((1 - alpha) / alpha)

    def compute_negative_margin_error(
        image: jax.Array, label: jax.Array, parameters: Parameters
    ) -> jax.Array:
        logits = logits_fn(image)
        chex.assert_shape(
            logits, (1, None), custom_message="logits_fn must return (batch, classes)"
        )
        margins, _ = compute_margins(logits, label)
        return -jnp.abs(margins[0] - target_margin)

    return _maximize_objective(
        key,
        compute_negative_margin_error,
        transform,
        images,
        labels,
        initial_parameters=initial_parameters,
        sampler=polyak(step_size=step_size),
        max_steps=max_steps,
    )


def find_hard_segmentation_transforms(
    key: jax.Array,
    logits_fn: LogitsFunction,
    transform: Transform,
    images: jax.Array,
    targets: jax.Array,
    *,
    initial_parameters: Parameters,
    max_steps: int = DEFAULT_MAX_STEPS,
    step_size: float = DEFAULT_STEP_SIZE,
) -> Parameters:
    """Find, for each image, transform parameters that raise its per-pixel cross-entropy.

    The targets are warped with the image, so the labels stay correct. The result is a constant for
    differentiation.

    Args:
        key: A random key, for operations that add noise.
        logits_fn: Maps images (B, H, W, C) to logits (B, H, W, classes), each independently.
        transform: The operations to search.
        images: Floats (N, H, W, C) in [0, 1].
        targets: Class probabilities (N, H, W, classes). An ignored pixel has only zeros.
        initial_parameters: Where the search starts, in the layout of the result.
        max_steps: The number of signed gradient steps.
        step_size: The change of each parameter per step.

    Returns:
        Parameters in [-1, 1] by operation name, each of shape (N, *operation.shape).

    Raises:
        AssertionError: If an array has the wrong shape.
    """
    chex.assert_rank([images, targets], 4)
    chex.assert_equal_shape_prefix([images, targets], 3)

    def compute_loss(image: jax.Array, target: jax.Array, parameters: Parameters) -> jax.Array:
        # Targets are interpolated only here. Nearest-neighbor resampling has no gradient, and
        # without one the search would try to misalign the image and its mask.
        warped_target = transform.move(target, parameters, resample)
        return compute_pixel_cross_entropy(logits_fn(image), warped_target)[0]

    return _maximize_objective(
        key,
        compute_loss,
        transform,
        images,
        targets,
        initial_parameters=initial_parameters,
        sampler=from_optax(optax.sign_sgd(step_size)),
        max_steps=max_steps,
    )


def _maximize_objective(
    key: jax.Array,
    compute_objective: Callable[[jax.Array, jax.Array, Parameters], jax.Array],
    transform: Transform,
    images: jax.Array,
    targets: jax.Array,
    *,
    initial_parameters: Parameters,
    sampler: Sampler,
    max_steps: int,
) -> Parameters:
    """Maximize `compute_objective(transformed image, target, parameters)`, each a batch of one."""
    for name, operation in transform.operations.items():
        chex.assert_shape(initial_parameters[name], (len(images), *operation.shape))

    def compute_example_objective(
        parameters: Parameters, example: tuple[jax.Array, jax.Array, jax.Array]
    ) -> jax.Array:
        noise_key, image, target = example
        batched_parameters = jax.tree.map(lambda leaf: leaf[None], parameters)
        transformed_image = transform.apply(noise_key, image[None], batched_parameters)
        return compute_objective(transformed_image, target[None], batched_parameters)

    def clip_parameters(parameters: Parameters) -> Parameters:
        return jax.tree.map(lambda leaf: leaf.clip(-1, 1), parameters)

    def run_search() -> Parameters:
        # The samplers used here ignore their keys, so the operations' noise can use the same ones.
        keys = jax.random.split(key, len(images))
        result = search(
            compute_example_objective,
            initial_parameters,
            sampler,
            project=clip_parameters,
            keys=keys,
            conditions=(keys, images, targets),
            max_steps=max_steps,
            measure_end=False,
        )
        return result.position

    return call_without_gradient(run_search)
