"""icnjax's training step, sampler loop, warps and ICN round, and stock Flax for comparison."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict
from timing import BenchmarkCase, WorkMetrics

import icnjax
from icnjax import devices, methods, ops, samplers, tasks
from icnjax.pipeline import builders
from icnjax.pipeline.trainer_builder import compute_steps_per_round
from icnjax.training.data_loader import get_batch_indices
from icnjax.training.optimizers import build_optimizer
from icnjax.training.step import StepFunctions, TrainInputs, TrainState


def _create_network(model_name: str, precision: str) -> tasks.Network:
    model = icnjax.models.create(model_name, num_classes=10, precision=precision)
    return tasks.Network(model, tasks.softmax(10))


def build_training_step(
    precision: str, model_name: str, images: np.ndarray, labels: np.ndarray, repeat_count: int
) -> BenchmarkCase:
    """Return the plain training step of a classifier with ten classes."""
    network = _create_network(model_name, precision)
    return _build_steps(network, methods.plain(), images, labels, repeat_count)


def build_model_step(
    model_name: str, options: dict, images: np.ndarray, labels: np.ndarray, repeat_count: int
) -> BenchmarkCase:
    """Return the plain training step of any model. Masks as `labels` select segmentation."""
    create_task = tasks.softmax if labels.ndim == 1 else tasks.segmentation
    model = icnjax.models.create(model_name, **options)
    network = tasks.Network(model, create_task(options["num_classes"]))
    return _build_steps(network, methods.plain(), images, labels, repeat_count)


def build_scnn_step(
    config: ConfigDict, images: np.ndarray, labels: np.ndarray, repeat_count: int
) -> BenchmarkCase:
    """Return the training step of the config's model and method."""
    network = _create_network(config.model.name, "auto")
    return _build_steps(network, builders.build_method(config), images, labels, repeat_count)


def _build_steps(
    network: tasks.Network,
    method: methods.Method,
    images: np.ndarray,
    labels: np.ndarray,
    repeat_count: int,
) -> BenchmarkCase:
    step_functions = StepFunctions(network, method, optax.sgd(1e-4, momentum=0.9))
    inputs = devices.replicate(TrainInputs(jax.random.key(0), images, labels))
    state = devices.parallelize(step_functions.init)(inputs)
    run_steps = devices.parallelize(step_functions.run_steps)
    batch_indices = np.tile(np.arange(len(images)), (repeat_count, 1))

    def run() -> None:
        jax.block_until_ready(run_steps(state, inputs, batch_indices, repeat_count))

    return BenchmarkCase(run, repeat_count)


def build_input_gradient(
    precision: str,
    model_name: str,
    images: np.ndarray,
    labels: np.ndarray,
    repeat_count: int,
    slots: int | None = None,
) -> BenchmarkCase:
    """Return a step of gradient ascent on the images, inside `samplers.search`."""
    network, key = _create_network(model_name, precision), jax.random.key(0)
    variables = jax.jit(network.init, static_argnums=1)(key, images.shape[1:])

    @devices.parallelize
    def run_chains(variables: tasks.Variables, *chains: jax.Array) -> samplers.SearchResult:
        initial_images, classes = devices.share(chains)
        result = samplers.search(
            lambda image, label: network.logits(variables, image[None])[0, label],
            initial_images,
            samplers.sgd(step_size=0.01),
            keys=jax.random.split(key, len(initial_images)),
            conditions=classes,
            max_steps=repeat_count - 1,  # one more gradient gives the final value
            slots=slots,
        )
        return devices.gather(result, len(images))

    arguments = devices.replicate((variables, images, labels))
    return BenchmarkCase(lambda: jax.block_until_ready(run_chains(*arguments)), repeat_count)


def create_transform(config: ConfigDict) -> ops.Transform:
    """Return the transform that SCNN searches under `config`."""
    return ops.Transform(builders.build_operations(config, config.scnn.operations))


def build_warp(
    config: ConfigDict, images: np.ndarray, with_gradient: bool, repeat_count: int
) -> BenchmarkCase:
    """Return the warps in a loop, as in training, optionally with their parameters' gradient."""
    key, transform = jax.random.key(0), create_transform(config)

    def apply_warps(_: int, carry: tuple) -> tuple:
        """Each iteration uses the previous one's results, so that XLA can drop none."""
        inputs, parameters = carry
        warped, pullback = jax.vjp(lambda p: transform.apply(key, inputs, p), parameters)
        if with_gradient:
            return warped, optax.tree.add_scale(parameters, 1e-9, *pullback(inputs))
        return warped, jax.tree.map(jnp.negative, parameters)

    @devices.parallelize
    def run_loop(*arguments: object) -> tuple:
        results = jax.lax.fori_loop(0, repeat_count, apply_warps, devices.share(arguments))
        return devices.gather(results, len(images))

    arguments = devices.replicate((images, transform.draw(key, len(images))))
    return BenchmarkCase(lambda: jax.block_until_ready(run_loop(*arguments)), repeat_count)


class StockIcnCnn(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = 2 * images - 1
        for width in (64, 128, 256, 512):
            x = nn.leaky_relu(nn.Conv(width, (5, 5), strides=2, padding=2)(x), 0.2)
        return nn.Dense(10)(x.reshape(len(x), -1))


def build_stock_gradient(workload: str, images: np.ndarray, labels: np.ndarray) -> BenchmarkCase:
    """Return the gradient alone with `nn.Conv`, outside any loop, where that is at its fastest."""
    model = StockIcnCnn()
    variables = jax.jit(model.init)(jax.random.key(0), images[:1])

    def compute_loss(variables: tasks.Variables, inputs: jax.Array) -> jax.Array:
        logits = model.apply(variables, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum()

    argument_index = 0 if workload == "training step" else 1
    compute_gradient = jax.jit(jax.grad(compute_loss, argument_index))
    return BenchmarkCase(
        lambda: jax.block_until_ready(compute_gradient(variables, images)), max_trials=1
    )


def build_icn_round(config: ConfigDict, warm_up_rounds: int) -> tuple[BenchmarkCase, dict]:
    """Return a round that follows some training, and the fields of `pytorch_icn.RoundInputs`."""
    train = builders.load_dataset(config, None).train
    image_count, batch_size = len(train.labels), config.train.batch_size
    step_count = compute_steps_per_round(config, image_count)
    step_functions = StepFunctions(
        builders.build_network(config, 10, config.precision, None),
        builders.build_method(config),
        build_optimizer(step_count, **config.optimizer),
    )
    inputs = devices.replicate(TrainInputs(jax.random.key(0), train.images, train.labels))
    run_steps = devices.parallelize(step_functions.run_steps)
    refresh = devices.parallelize(step_functions.refresh)

    def run_round(state: TrainState, round_index: int) -> tuple[TrainState, WorkMetrics]:
        indices = get_batch_indices(
            0, image_count, batch_size, round_index * step_count, step_count
        )
        state, _ = run_steps(state, inputs, indices, step_count)
        state, metrics, _ = refresh(state, inputs)
        names = ("chain_success", "chain_steps", "chain_steps_max")
        values = jax.device_get([metrics[name] for name in names])
        return state, WorkMetrics(zip(names, (round(x.item(), 2) for x in values), strict=True))

    state = devices.parallelize(step_functions.init)(inputs)
    for round_index in range(warm_up_rounds):
        state, _ = run_round(state, round_index)

    buffer = jax.device_get(state.method["icn"])
    negative_count = min(int(buffer.added), len(buffer.images))
    first_step = warm_up_rounds * step_count
    round_inputs = {
        "config": config.to_dict(),
        "params": jax.device_get(state.variables["params"]),
        "images": train.images,
        "labels": train.labels,
        "batch_indices": get_batch_indices(0, image_count, batch_size, first_step, step_count),
        "negatives": buffer.images[:negative_count],
        "negative_classes": buffer.classes[:negative_count],
    }
    return BenchmarkCase(lambda: run_round(state, warm_up_rounds)[1]), round_inputs
