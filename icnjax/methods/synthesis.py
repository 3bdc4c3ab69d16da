"""Synthesis of pseudo-negatives: images that maximize a class logit of a classifier."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import lax

from icnjax.checks import check_integer
from icnjax.methods.icn_loss import compute_reference_log_density
from icnjax.samplers import Sampler, SearchResult, above, adam, is_exact, search
from icnjax.samplers.stopping import StoppingCriterion, convert_probability_to_logit
from icnjax.samplers.tracing import call_without_gradient
from icnjax.tasks import Network, Variables

type LogitsFunction = Callable[[jax.Array], jax.Array]
"""Maps a batch of images to a batch of logits, treating each image independently."""

DEFAULT_SAMPLER = adam()
DEFAULT_CONFIDENCE = 0.95
DEFAULT_MAX_STEPS = 200
DEFAULT_SLOTS = 128
_DEFAULT_STOP = above(convert_probability_to_logit(DEFAULT_CONFIDENCE))


def clip_pixels(images: jax.Array) -> jax.Array:
    """Project images onto the valid pixel range.

    Args:
        images: Floats of any shape.

    Returns:
        `images`, clipped to [0, 1].
    """
    return images.clip(0, 1)


def _compute_class_logit(
    logits_fn: LogitsFunction, image: jax.Array, class_index: jax.Array
) -> jax.Array:
    """Compute one logit of a single image. It is NaN if `class_index` is out of range."""
    logits = logits_fn(image[None])
    chex.assert_shape(logits, (1, None), custom_message="logits_fn must return (batch, classes)")
    return logits[0].at[class_index].get(mode="fill", wrap_negative_indices=False)


def _get_chain_keys(key: jax.Array, chain_count: int) -> jax.Array:
    """Split a single key, or pass through an array that already has one key per chain."""
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    keys = jax.random.split(key, chain_count) if key.ndim == 0 else key
    chex.assert_shape(keys, (chain_count,))
    return keys


def synthesize_negatives(
    key: jax.Array,
    logits_fn: LogitsFunction,
    initial_images: jax.Array,
    classes: jax.Array,
    *,
    sampler: Sampler = DEFAULT_SAMPLER,
    stop: StoppingCriterion = _DEFAULT_STOP,
    max_steps: int = DEFAULT_MAX_STEPS,
    slots: int | None = DEFAULT_SLOTS,
) -> SearchResult:
    """Optimize the pixels of N images until a classifier assigns each to a given class.

    This is the synthesis step of Jin, Lazarow and Tu, "Introspective Classification with
    Convolutional Nets" (2017). Chain `i` maximizes logit `classes[i]` and keeps its pixels in
    [0, 1]. An exact sampler (`mala`, `hmc`) instead takes all `max_steps` steps, and samples the
    paper's equation 6: `exp(logit)` times the density of `sample_reference_noise`.

    The result is a constant for differentiation, so a loss may call this function with a
    `logits_fn` that closes over the parameters being differentiated.

    Args:
        key: A random key, or an array of N keys, one per chain.
        logits_fn: Maps images (B, H, W, C) to logits (B, classes) for any B. It is differentiated
            and vectorized, so it must be pure and treat each image independently: use inference
            mode for BatchNorm and dropout.
        initial_images: Floats (N, H, W, C) in [0, 1], such as `sample_reference_noise` or real
            images of other classes. Any other shape (N, ...) that `logits_fn` accepts works too.
        classes: Integers (N,) in [0, classes). A chain whose class is out of range does not move,
            and its `value` is NaN.
        sampler: The update rule. The default is `samplers.adam()`.
        stop: A predicate on a chain's logit, such as `samplers.above(threshold)` or
            `samplers.never`. The default stops once the sigmoid of the logit exceeds 0.95.
        max_steps: The largest number of steps of a chain.
        slots: How many chains advance at once. It bounds the memory, and does not affect the
            result. None advances all N.

    Returns:
        A `SearchResult` whose `position` holds the images, and whose `value` holds their logits.

    Raises:
        AssertionError: If an array, or the output of `logits_fn`, has the wrong shape or dtype.
        UsageError: If `max_steps` is negative or `slots` is not positive.
    """
    chex.assert_shape(initial_images, (None, None, ...))
    chex.assert_shape(classes, (len(initial_images),))
    chex.assert_type([initial_images, classes], [float, int])
    if not isinstance(max_steps, jax.Array):
        check_integer("max_steps", max_steps, 0)
    if slots is not None:
        check_integer("slots", slots, 1)
    compute_logit = functools.partial(_compute_class_logit, logits_fn)
    run_search = functools.partial(
        search,
        keys=_get_chain_keys(key, len(initial_images)),
        max_steps=max_steps,
        conditions=classes,
        slots=slots,
    )

    def maximize_logits() -> SearchResult:
        return run_search(compute_logit, initial_images, sampler, stop, clip_pixels)

    def compute_log_density(image: jax.Array, class_index: jax.Array) -> jax.Array:
        return compute_logit(image, class_index) + compute_reference_log_density(image)

    def sample_density() -> SearchResult:
        result = run_search(compute_log_density, initial_images, sampler)
        images = clip_pixels(result.position)
        logits = lax.map(lambda args: compute_logit(*args), (images, classes), batch_size=slots)
        return result._replace(position=images, value=logits)

    return call_without_gradient(sample_density if is_exact(sampler) else maximize_logits)


def make_chain_class_grid(network: Network, chains_per_class: int) -> jax.Array:
    """Assign a class to each chain of a grid that has one column per generative class.

    Args:
        network: The network, whose task lists the generative classes.
        chains_per_class: The number of rows of the grid.

    Returns:
        Class indices of shape (`chains_per_class`, generative classes).
    """
    return jnp.tile(jnp.array(network.task.generative_classes), (chains_per_class, 1))


def _map_over_class_grid[Result](
    function: Callable[[jax.Array, LogitsFunction, jax.Array, jax.Array], Result],
    network: Network,
    variables: Variables,
    initial_images: jax.Array,
    keys: jax.Array,
) -> Result:
    """Call `function(keys, logits_fn, images, classes)` on a grid of chains, once per network."""
    chains_per_class, class_count = keys.shape
    if not network.task.network_per_class:
        classes = make_chain_class_grid(network, chains_per_class)
        result = function(
            keys.ravel(),
            functools.partial(network.logits, variables),
            lax.collapse(initial_images, 0, 2),
            classes.ravel(),
        )
        return jax.tree.map(lambda leaf: leaf.reshape(*classes.shape, *leaf.shape[1:]), result)

    def run_column(column: tuple[Variables, jax.Array, jax.Array]) -> Result:
        member_variables, column_images, column_keys = column

        def compute_member_logits(images: jax.Array) -> jax.Array:
            return network.compute_member_logit(member_variables, images)[:, None]

        logit_indices = jnp.zeros(chains_per_class, jnp.int32)
        return function(column_keys, compute_member_logits, column_images, logit_indices)

    # Under vmap every class waits for the slowest one, which pays off only on an accelerator.
    vectorized_class_count = None if jax.default_backend() == "cpu" else class_count
    columns = (variables, initial_images.swapaxes(0, 1), keys.T)
    result = lax.map(run_column, columns, batch_size=vectorized_class_count)
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), result)


def run_for_each_class[Result](
    run_chains: Callable[..., Result],
    network: Network,
    variables: Variables,
    initial_images: jax.Array,
    keys: jax.Array,
) -> Result:
    """Run a sampling loop on the class logits of a network, for a grid of chains.

    Args:
        run_chains: Called as `run_chains(objective, start, keys=, conditions=)`, with the meanings
            that these have in `samplers.search`. Its results have one row per chain.
        network: The network, which may have one member per class.
        variables: Its variables.
        initial_images: float32 (chains, classes, H, W, C), laid out as `make_chain_class_grid`.
        keys: Random keys of shape (chains, classes).

    Returns:
        The results of `run_chains`, with leading axes (chains, classes).
    """

    def run_on_logits(
        chain_keys: jax.Array, logits_fn: LogitsFunction, images: jax.Array, classes: jax.Array
    ) -> Result:
        objective = functools.partial(_compute_class_logit, logits_fn)
        return run_chains(objective, images, keys=chain_keys, conditions=classes)

    return _map_over_class_grid(run_on_logits, network, variables, initial_images, keys)


def synthesize_class_grid(
    keys: jax.Array,
    network: Network,
    variables: Variables,
    initial_images: jax.Array,
    *,
    sampler: Sampler,
    stop: StoppingCriterion,
    max_steps: int,
    slots: int | None,
) -> SearchResult:
    """Run `synthesize_negatives` on a network, for a grid of chains.

    Args:
        keys: Random keys of shape (chains, classes).
        network: The network, which may have one member per class.
        variables: Its variables.
        initial_images: float32 (chains, classes, H, W, C), laid out as `make_chain_class_grid`.
        sampler: The update rule.
        stop: A predicate on a chain's logit.
        max_steps: The largest number of steps of a chain.
        slots: How many chains advance at once, or None for all.

    Returns:
        The images and their logits, with leading axes (chains, classes).
    """
    synthesize = functools.partial(
        synthesize_negatives, sampler=sampler, stop=stop, max_steps=max_steps, slots=slots
    )
    return _map_over_class_grid(synthesize, network, variables, initial_images, keys)
