"""Checks the pure functions under `pmap` and `shard_map`. It needs a process with two devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from icnjax import methods, models, ops, samplers

AXIS_NAME = "data"
MESH = jax.make_mesh((2,), (AXIS_NAME,), (AxisType.Auto,))
KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).uniform(0.3, 0.7, (2, 4, 2, 2, 1)).astype(np.float32)
LABELS = np.array([[0, 1, 1, 0], [1, 1, 0, 1]])
WEIGHTS = np.float32([[1, -1], [2, -2], [-1, 1], [0.5, -0.5]])
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4)


def map_with_pmap(function):
    return jax.pmap(function, AXIS_NAME)


def map_with_shard_map(function):
    """Map over the leading axis, as `pmap` does, but with the check of varying axes."""

    @jax.jit
    @jax.shard_map(mesh=MESH, in_specs=P(AXIS_NAME), out_specs=P(AXIS_NAME))
    def run(*arguments):
        results = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
        return jax.tree.map(lambda leaf: leaf[None], results)

    return run


def apply_linear_model(images, weights=WEIGHTS):
    return (images.reshape(len(images), -1) - 0.5) @ weights


def synthesize(images=IMAGES[0], labels=LABELS[0], weights=WEIGHTS, step_size=0.05, threshold=1.0):
    return methods.synthesize_negatives(
        KEY,
        functools.partial(apply_linear_model, weights=weights),
        images,
        labels,
        sampler=samplers.sgd(step_size=step_size),
        stop=samplers.above(threshold),
        max_steps=9,
        slots=3,
    ).position


def synthesize_with_numpy(
    images=IMAGES[0], labels=LABELS[0], weights=WEIGHTS, step_size=0.05, threshold=1.0
):
    pixels, directions = images.reshape(4, 4), weights.T[labels]
    for _ in range(9):
        is_active = np.vecdot(pixels - 0.5, directions) <= threshold
        pixels = np.where(is_active[:, None], (pixels + step_size * directions).clip(0, 1), pixels)
    return pixels.reshape(images.shape)


def apply_all_functions(images, labels):
    transform = ops.Transform({"colour": ops.operations.colour(brightness=0.5)})
    parameters = methods.find_hard_transforms(
        KEY, apply_linear_model, transform, images, labels, spread=0, max_steps=4
    )
    buffer = methods.ImageBuffer.create(4, images.shape[1:]).add(synthesize(images, labels), labels)
    negatives, _ = buffer.get_newest_images(4)
    _, antibodies = methods.apply_clonal_selection(
        KEY,
        methods.Antibodies.create(2, 8, 4),
        images,
        labels,
        mutation=0.0,
        crossover=0.0,
        axis_name=AXIS_NAME,
    )
    return {
        "hard_logits": apply_linear_model(transform.apply(KEY, images, parameters)),
        "negatives": negatives,
        "loss": methods.compute_icn_loss(1.0, apply_linear_model(images), labels, labels >= 0),
        "antibodies": antibodies.vectors,
    }


def check_all_functions(map_function):
    results = jax.device_get(map_function(apply_all_functions)(IMAGES, LABELS))
    assert_close(results["hard_logits"], 0)
    for device, (images, labels) in enumerate(zip(IMAGES, LABELS, strict=True)):
        assert_close(results["negatives"][device], synthesize_with_numpy(images, labels), atol=2e-3)
        penalty = np.logaddexp(0, apply_linear_model(images)[range(4), labels]).mean()
        assert_close(results["loss"][device], 0.7 + 0.3 * penalty)
        assert_close(results["antibodies"][device, 1, :5], IMAGES[LABELS == 1].reshape(5, 4))


def check_one_varying_argument(name, values):
    """All other inputs are replicated, so the search itself must find that its result varies."""
    results = map_with_shard_map(lambda value: synthesize(**{name: value}))(values)
    assert_close(results, [synthesize_with_numpy(**{name: value}) for value in values])


def check_replicated_results():
    @jax.jit
    @jax.shard_map(mesh=MESH, in_specs=P(AXIS_NAME), out_specs=P())
    def run(images, labels):
        antibodies = apply_all_functions(images[0], labels[0])["antibodies"]
        return synthesize(), antibodies

    negatives, _ = run(IMAGES, LABELS)
    assert_close(negatives, synthesize_with_numpy())


def check_buffer_per_device():
    def sample_classes(buffer):
        _, classes = buffer.sample_images(KEY, 50)
        return classes

    buffers = methods.ImageBuffer(np.uint8(IMAGES), np.arange(8).reshape(2, 4), np.array([1, 3]))
    classes = map_with_shard_map(sample_classes)(buffers)
    assert [set(row) for row in classes.tolist()] == [{0}, {4, 5, 6}]


def check_exact_sampler():
    def sample(images, labels):
        return methods.synthesize_negatives(
            KEY, apply_linear_model, images, labels, sampler=samplers.mala(), max_steps=3
        ).position

    assert_close(
        map_with_shard_map(sample)(IMAGES, LABELS), jax.jit(jax.vmap(sample))(IMAGES, LABELS)
    )


def check_gradient_of_convolutional_model():
    """The parameters are replicated and the batch is sharded, as in data-parallel training."""
    model = models.create("icn_cnn", num_classes=2, widths=(4,), precision="float32")
    variables = jax.jit(functools.partial(model.init, train=False))(KEY, IMAGES[0])
    transform = ops.Transform({"affine": ops.operations.affine()})

    def compute_loss(variables, images, labels):
        logits_fn = functools.partial(model.apply, variables, train=False)
        parameters = methods.find_hard_transforms(KEY, logits_fn, transform, images, labels)
        images = transform.apply(KEY, images, parameters)
        result = methods.synthesize_negatives(KEY, logits_fn, images, labels, max_steps=2)
        return methods.compute_icn_loss(0.0, logits_fn(result.position), labels, jnp.ones(4, bool))

    @jax.jit
    @jax.shard_map(mesh=MESH, in_specs=(P(), P(AXIS_NAME), P(AXIS_NAME)), out_specs=P())
    def compute_sharded_gradient(variables, images, labels):
        return jax.grad(compute_loss)(variables, images[0], labels[0])

    gradients = jax.jit(jax.vmap(jax.grad(compute_loss), (None, 0, 0)))(variables, IMAGES, LABELS)
    expected = jax.tree.map(lambda leaf: np.sum(np.asarray(leaf), 0), gradients)
    jax.tree.map(assert_close, compute_sharded_gradient(variables, IMAGES, LABELS), expected)


if __name__ == "__main__":
    check_all_functions(map_with_pmap)
    check_all_functions(map_with_shard_map)
    check_one_varying_argument("weights", np.stack([WEIGHTS, -WEIGHTS]))
    check_one_varying_argument("step_size", np.float32([0.01, 0.1]))
    check_one_varying_argument("threshold", np.float32([0.2, 1.5]))
    check_replicated_results()
    check_buffer_per_device()
    check_exact_sampler()
    check_gradient_of_convolutional_model()
    print(f"checked on {jax.device_count()} devices")
