"""Negatives from a DCGAN (Radford, Metz and Chintala, 2016), with one GAN for each class."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from icnjax.models import Conv

BATCH_SIZE = 32
LATENT_SIZE = 64
OPTIMIZER = optax.adam(2e-4, b1=0.5)


def normalize_batch(x: jax.Array) -> jax.Array:
    """Apply BatchNorm without running statistics, since the networks always see full batches."""
    return nn.GroupNorm(num_groups=x.shape[-1])(x[None])[0]


class Generator(nn.Module):
    """Maps latent vectors to square images in [0, 1], through two upsampling layers."""

    image_shape: tuple[int, ...]
    width: int

    @nn.compact
    def __call__(self, latents: jax.Array) -> jax.Array:
        size = self.image_shape[0] // 4
        x = nn.DenseGeneral((size, size, 2 * self.width))(latents)
        for channel_count in (self.width, self.image_shape[-1]):
            # Four outputs per position are equivalent to a transposed convolution of stride 2.
            x = Conv(4 * channel_count, (3, 3))(nn.relu(normalize_batch(x)))
            x = x.reshape(-1, size, size, 2, 2, channel_count).swapaxes(2, 3)
            size *= 2
            x = x.reshape(-1, size, size, channel_count)
        return nn.sigmoid(x)


class Discriminator(nn.Module):
    """Maps images in [0, 1] to the logit of being real."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.leaky_relu(Conv(self.width, (5, 5), stride=2)(2 * images - 1), 0.2)
        x = nn.leaky_relu(normalize_batch(Conv(2 * self.width, (5, 5), stride=2)(x)), 0.2)
        return nn.Dense(1)(x.reshape(len(x), -1))


class NetworkState(NamedTuple):
    """The training state of the generator or the discriminator."""

    variables: optax.Params
    optimizer_state: optax.OptState


def initialize_state(model: nn.Module, key: jax.Array, inputs: jax.Array) -> NetworkState:
    """Initialize a network and its optimizer."""
    variables = model.init(key, inputs)
    return NetworkState(variables, OPTIMIZER.init(variables))


def apply_gradient_step(state: NetworkState, loss_fn: Callable[..., jax.Array]) -> NetworkState:
    """Take one optimizer step on `loss_fn`, a function of the variables."""
    gradients = jax.grad(loss_fn)(state.variables)
    updates, optimizer_state = OPTIMIZER.update(gradients, state.optimizer_state)
    return NetworkState(optax.apply_updates(state.variables, updates), optimizer_state)


@functools.partial(jax.jit, static_argnames=("sample_count", "width", "step_count"))
def train_and_sample(
    key: jax.Array, real_images: jax.Array, *, sample_count: int, width: int, step_count: int
) -> jax.Array:
    """Train a GAN on uint8 images with the non-saturating loss, and sample from it."""
    image_shape = real_images.shape[1:]
    generator, discriminator = Generator(image_shape, width), Discriminator(width)
    generator_key, discriminator_key, training_key, sampling_key = jax.random.split(key, 4)

    def generate_batch(variables, latent_key):
        return generator.apply(variables, jax.random.normal(latent_key, (BATCH_SIZE, LATENT_SIZE)))

    def compute_cross_entropy(variables, images, *, is_real):
        logits = jnp.asarray(discriminator.apply(variables, images))
        return nn.softplus(-logits if is_real else logits).mean()

    def train_step(step, states):
        generator_state, discriminator_state = states
        latent_key, batch_key = jax.random.split(jax.random.fold_in(training_key, step))
        real_batch = jax.random.choice(batch_key, real_images, (BATCH_SIZE,)) / 255
        fake_batch = generate_batch(generator_state.variables, latent_key)

        def compute_discriminator_loss(variables):
            real_loss = compute_cross_entropy(variables, real_batch, is_real=True)
            return real_loss + compute_cross_entropy(variables, fake_batch, is_real=False)

        discriminator_state = apply_gradient_step(discriminator_state, compute_discriminator_loss)

        def compute_generator_loss(variables):
            images = generate_batch(variables, latent_key)
            return compute_cross_entropy(discriminator_state.variables, images, is_real=True)

        return apply_gradient_step(generator_state, compute_generator_loss), discriminator_state

    initial_states = (
        initialize_state(generator, generator_key, jnp.zeros((2, LATENT_SIZE))),
        initialize_state(discriminator, discriminator_key, real_images[:2] / 255),
    )
    generator_state, _ = jax.lax.fori_loop(0, step_count, train_step, initial_states)
    batch_keys = jax.random.split(sampling_key, math.ceil(sample_count / BATCH_SIZE))
    batches = jax.lax.map(functools.partial(generate_batch, generator_state.variables), batch_keys)
    return batches.reshape(-1, *image_shape)[:sample_count]


def generate_negatives(
    seed: int, real_images: np.ndarray, sample_count: int, *, is_full_size: bool
) -> np.ndarray:
    """Generate float32 negatives in [0, 1] from the uint8 images of one class."""
    samples = train_and_sample(
        jax.random.key(seed),
        real_images,
        sample_count=sample_count,
        width=64 if is_full_size else 16,
        step_count=10_000 if is_full_size else 1000,
    )
    return np.asarray(samples)
