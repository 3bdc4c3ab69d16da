"""The stems, branches, shortcuts and merge functions from which residual networks are composed."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from icnjax.models.builder import SAMPLING_RNG_STREAM, LayerBuilder
from icnjax.models.residual.base import BlockInputs
from icnjax.ops.pooling import average_pool

# Stems


def apply_linear_stem(builder: LayerBuilder, x: jax.Array, channels: int) -> jax.Array:
    """Apply a 3x3 convolution without normalization or activation.

    Args:
        builder: Creates the layers.
        x: Images of shape (N, H, W, C).
        channels: The number of output channels.

    Returns:
        A feature map of shape (N, H, W, channels).
    """
    return builder.apply_conv(x, channels, name="stem")


def apply_activated_stem(builder: LayerBuilder, x: jax.Array, channels: int) -> jax.Array:
    """Apply a 3x3 convolution, BatchNorm and ReLU.

    Args:
        builder: Creates the layers.
        x: Images of shape (N, H, W, C).
        channels: The number of output channels.

    Returns:
        A feature map of shape (N, H, W, channels).
    """
    return builder.apply_batch_norm_relu(apply_linear_stem(builder, x, channels), name="stem_norm")


# Branches


def apply_basic_branch(block: BlockInputs) -> jax.Array:
    """Apply two 3x3 convolutions, each followed by BatchNorm, with ReLU between them.

    Args:
        block: The block's input and settings.

    Returns:
        The branch, with `block.channels` channels and stride `block.stride`.
    """
    builder = block.builder
    x = builder.apply_conv_norm_relu(block.x, block.channels, stride=block.stride)
    return builder.apply_batch_norm(builder.apply_conv(x, block.channels))


def apply_pre_activation_branch(block: BlockInputs, dropout: float = 0.0) -> jax.Array:
    """Apply two 3x3 convolutions to the activated input, with BatchNorm and ReLU between them.

    Args:
        block: The block's input and settings.
        dropout: The dropout rate before the second convolution.

    Returns:
        The branch, with `block.channels` channels and stride `block.stride`.
    """
    builder = block.builder
    x = builder.apply_conv_norm_relu(block.activated, block.channels, stride=block.stride)
    return builder.apply_conv(builder.apply_dropout(x, dropout), block.channels)


def apply_pre_activation_bottleneck_branch(block: BlockInputs) -> jax.Array:
    """Apply 1x1, 3x3 and 1x1 convolutions to the activated input, with a bottleneck ratio of 4.

    Args:
        block: The block's input and settings.

    Returns:
        The branch, with `block.channels` channels and stride `block.stride`.
    """
    builder = block.builder
    bottleneck_channels = block.channels // 4
    x = builder.apply_conv_norm_relu(
        block.activated, bottleneck_channels, kernel_size=1, stride=block.stride
    )
    x = builder.apply_conv_norm_relu(x, bottleneck_channels)
    return builder.apply_conv(x, block.channels, kernel_size=1)


def apply_grouped_branch(block: BlockInputs, cardinality: int, group_width: int) -> jax.Array:
    """Apply ResNeXt's parallel bottlenecks, which are equivalent to one grouped convolution.

    Args:
        block: The block's input and settings.
        cardinality: The number of groups.
        group_width: The number of channels per group in stage 0. It doubles in each later stage.

    Returns:
        The branch, with `block.channels` channels and stride `block.stride`.
    """
    builder = block.builder
    inner_channels = cardinality * group_width * 2**block.stage_index
    x = builder.apply_conv_norm_relu(block.x, inner_channels, kernel_size=1)
    x = builder.apply_conv_norm_relu(x, inner_channels, stride=block.stride, groups=cardinality)
    return builder.apply_batch_norm(builder.apply_conv(x, block.channels, kernel_size=1))


def apply_pyramid_branch(block: BlockInputs) -> jax.Array:
    """Apply PyramidNet's branch: BatchNorm followed by the basic branch, with a single ReLU.

    Args:
        block: The block's input and settings.

    Returns:
        The branch, with `block.channels` channels and stride `block.stride`.
    """
    return apply_basic_branch(block._replace(x=block.builder.apply_batch_norm(block.x)))


def apply_dual_stream_branch(block: BlockInputs) -> jax.Array:
    """Apply the four 3x3 convolutions within and between the two streams of ResNet in ResNet.

    The streams are concatenated along the channel axis, so these form a single convolution.

    Args:
        block: The block's input and settings.

    Returns:
        The branch, with `block.channels` channels and stride `block.stride`.
    """
    return block.builder.apply_conv(block.x, block.channels, stride=block.stride)


# Shortcuts


def _resize_channels(x: jax.Array, channels: int) -> jax.Array:
    """Truncate or zero-pad the channel axis to the size `channels`."""
    padding = max(channels - x.shape[-1], 0)
    return jnp.pad(x[..., :channels], [(0, 0), (0, 0), (0, 0), (0, padding)])


def apply_subsampling_shortcut(block: BlockInputs) -> jax.Array:
    """Subsample the input and zero-pad its channels: option A of the ResNet paper.

    Args:
        block: The block's input and settings.

    Returns:
        The shortcut, with `block.channels` channels and stride `block.stride`.
    """
    return _resize_channels(block.x[:, :: block.stride, :: block.stride], block.channels)


def apply_average_pool_shortcut(block: BlockInputs) -> jax.Array:
    """Downsample the input by average pooling and zero-pad its channels.

    Args:
        block: The block's input and settings.

    Returns:
        The shortcut, with `block.channels` channels and stride `block.stride`.
    """
    x = average_pool(block.x) if block.stride > 1 else block.x
    return _resize_channels(x, block.channels)


def apply_projection_shortcut(block: BlockInputs) -> jax.Array:
    """Apply a 1x1 convolution to the activated input if the shape changes: option B of ResNet.

    Args:
        block: The block's input and settings.

    Returns:
        The shortcut, with `block.channels` channels and stride `block.stride`.
    """
    if block.preserves_shape:
        return block.x
    return block.builder.apply_conv(
        block.activated, block.channels, kernel_size=1, stride=block.stride, name="shortcut"
    )


def apply_normalized_projection_shortcut(block: BlockInputs) -> jax.Array:
    """Apply a 1x1 convolution and BatchNorm if the shape changes.

    Args:
        block: The block's input and settings.

    Returns:
        The shortcut, with `block.channels` channels and stride `block.stride`.
    """
    if block.preserves_shape:
        return block.x
    return block.builder.apply_batch_norm(apply_projection_shortcut(block), name="shortcut_norm")


def apply_dual_stream_shortcut(block: BlockInputs) -> jax.Array:
    """Apply the shortcut of ResNet in ResNet, which only the residual stream has.

    The first half of the channels is the residual stream. The second half is the transient stream,
    whose shortcut is zero.

    Args:
        block: The block's input and settings.

    Returns:
        The shortcut, with `block.channels` channels and stride `block.stride`.
    """
    residual_stream = block.x[..., : block.x.shape[-1] // 2]
    stream_block = block._replace(
        x=residual_stream, activated=residual_stream, channels=block.channels // 2
    )
    return _resize_channels(apply_projection_shortcut(stream_block), block.channels)


def add_outer_projection(
    builder: LayerBuilder, inputs: jax.Array, outputs: jax.Array, stride: int
) -> jax.Array:
    """Add a projection shortcut across a sequence of blocks.

    Args:
        builder: Creates the layers.
        inputs: The input of the first block.
        outputs: The output of the last block.
        stride: The total stride of the blocks.

    Returns:
        The sum of `outputs` and a 1x1 convolution of `inputs`.
    """
    name = builder.allocate_name("outer")
    projection = builder.apply_conv(
        inputs, outputs.shape[-1], kernel_size=1, stride=stride, name=name
    )
    return outputs + projection


# Merge functions. Each call of `make_rng` advances a counter, so the order of the samples within a
# function determines the masks of a resumed run.


def _sample_survival_mask(block: BlockInputs, shape: tuple[int, ...] = ()) -> ArrayLike:
    """Sample a Bernoulli mask in training mode, and otherwise return its expected value."""
    if not block.builder.train:
        return block.survival_probability
    return jax.random.bernoulli(block.builder.make_rng(), block.survival_probability, shape)


def merge_by_addition(block: BlockInputs, shortcut: jax.Array, branch: jax.Array) -> jax.Array:
    """Add the shortcut and the branch.

    Args:
        block: Unused.
        shortcut: The output of the shortcut.
        branch: The output of the branch, of the same shape.

    Returns:
        `shortcut + branch`.
    """
    return shortcut + branch


def merge_with_relu(block: BlockInputs, shortcut: jax.Array, branch: jax.Array) -> jax.Array:
    """Add the shortcut and the branch, and apply ReLU.

    Args:
        block: Unused.
        shortcut: The output of the shortcut.
        branch: The output of the branch, of the same shape.

    Returns:
        `relu(shortcut + branch)`.
    """
    return nn.relu(shortcut + branch)


def merge_with_batch_norm_relu(
    block: BlockInputs, shortcut: jax.Array, branch: jax.Array
) -> jax.Array:
    """Add the shortcut and the branch, and apply BatchNorm and ReLU.

    Args:
        block: Provides the layer builder.
        shortcut: The output of the shortcut.
        branch: The output of the branch, of the same shape.

    Returns:
        `relu(batch_norm(shortcut + branch))`.
    """
    return block.builder.apply_batch_norm_relu(shortcut + branch)


def merge_with_stochastic_depth(
    block: BlockInputs, shortcut: jax.Array, branch: jax.Array
) -> jax.Array:
    """Drop the entire branch at random, with one sample for the batch.

    Args:
        block: Provides the survival probability, the mode and the random keys.
        shortcut: The output of the shortcut.
        branch: The output of the branch, of the same shape.

    Returns:
        `shortcut + mask * branch`. In evaluation mode, `mask` is the survival probability.
    """
    return shortcut + _sample_survival_mask(block) * branch


def merge_with_stochastic_depth_relu(
    block: BlockInputs, shortcut: jax.Array, branch: jax.Array
) -> jax.Array:
    """Apply `merge_with_stochastic_depth` and ReLU.

    Args:
        block: Provides the survival probability, the mode and the random keys.
        shortcut: The output of the shortcut.
        branch: The output of the branch, of the same shape.

    Returns:
        `relu(shortcut + mask * branch)`.
    """
    return nn.relu(merge_with_stochastic_depth(block, shortcut, branch))


def merge_with_separated_stochastic_depth(
    block: BlockInputs, shortcut: jax.Array, branch: jax.Array
) -> jax.Array:
    """Drop the branch's existing channels and the channels that the block adds independently.

    Args:
        block: Provides the survival probability, the mode and the random keys.
        shortcut: The output of the shortcut.
        branch: The output of the branch, of the same shape.

    Returns:
        `shortcut + mask * branch`. In evaluation mode, `mask` is the survival probability.
    """
    is_existing_channel = jnp.arange(block.channels) < block.x.shape[-1]
    existing_channel_mask = _sample_survival_mask(block)
    added_channel_mask = _sample_survival_mask(block)
    mask = jnp.where(is_existing_channel, existing_channel_mask, added_channel_mask)
    return shortcut + mask * branch


def merge_with_swapout(block: BlockInputs, shortcut: jax.Array, branch: jax.Array) -> jax.Array:
    """Drop every element of the shortcut and of the branch independently.

    In sampled inference, all images use the same masks, so that an image's output does not depend
    on its index in the batch.

    Args:
        block: Provides the survival probability, the mode and the random keys.
        shortcut: The output of the shortcut.
        branch: The output of the branch, of the same shape.

    Returns:
        The sum of the masked shortcut and the masked branch.
    """
    builder = block.builder
    if builder.module.has_rng(SAMPLING_RNG_STREAM):
        mask_shape = (2, *branch.shape[1:])
        masks = jax.random.bernoulli(builder.make_rng(), block.survival_probability, mask_shape)
        shortcut_mask, branch_mask = masks
        return shortcut_mask * shortcut + branch_mask * branch
    masked_shortcut = _sample_survival_mask(block, branch.shape) * shortcut
    masked_branch = _sample_survival_mask(block, branch.shape) * branch
    return masked_shortcut + masked_branch


def merge_with_learned_weight(
    block: BlockInputs, shortcut: jax.Array, branch: jax.Array
) -> jax.Array:
    """Scale the rectified branch by a learned scalar that is initially zero.

    tanh bounds the scalar to (-1, 1), whereas the paper uses projected gradient descent.

    Args:
        block: Provides the layer builder.
        shortcut: The output of the shortcut.
        branch: The output of the branch, of the same shape.

    Returns:
        `shortcut + tanh(weight) * relu(branch)`.
    """
    weight = block.builder.create_constant_param("weight", 0, ())
    return shortcut + jnp.tanh(weight) * nn.relu(branch)
