"""ResNet-18 with ImageNet weights, loaded from a file in timm's or torchvision's layout."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from icnjax.devices import PyTree
from icnjax.errors import UsageError, wrap_read_errors
from icnjax.models.builder import LayerBuilder
from icnjax.models.layers import Backbone, Dense, apply_global_average_pool
from icnjax.models.residual.variants import make_resnet18_config
from icnjax.ops.features import normalize_l2
from icnjax.ops.pooling import max_pool_3x3

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STDDEV = np.array([0.229, 0.224, 0.225], np.float32)

_WEIGHTS_FILE_NAME = "model.safetensors"
# Stored configs name the repository without a revision, so the revision is pinned here.
_DEFAULT_REPOSITORY = "timm/resnet18.a1_in1k"
_DEFAULT_REVISION = "491b427b45c94c7fb0e78b5474cc919aff584bbf"
_DEFAULT_WEIGHTS_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"

# The following tables map PyTorch's names to this model's variable paths.
_TENSOR_NAME_PATTERN = re.compile(
    r"(?:layer(?P<stage_number>\d+)\.(?P<block_index>\d+)\.)?(?P<layer>.+)\.(?P<parameter>\w+)"
)
_STEM_LAYER_NAMES = {"conv1": "stem", "bn1": "stem_norm"}
_BLOCK_LAYER_NAMES = {
    "conv1": "conv0",
    "bn1": "norm0",
    "conv2": "conv1",
    "bn2": "norm1",
    "downsample.0": "shortcut",
    "downsample.1": "shortcut_norm",
}
_COLLECTION_AND_VARIABLE_NAMES = {
    "weight": ("params", "scale"),
    "bias": ("params", "bias"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}


class PretrainedResNet18(Backbone):
    """ResNet-18 with ImageNet weights, for natural images. Its last stages can be fine-tuned.

    He, Zhang, Ren and Sun (2015), "Deep Residual Learning for Image Recognition". BatchNorm always
    uses its pretrained statistics, because a few training images cannot estimate them.

    Attributes:
        weights: A repository on the Hugging Face Hub as `OWNER/NAME` or `OWNER/NAME@REVISION`, a
            safetensors file, or a directory that contains `model.safetensors`. The default
            repository is read at a fixed revision.
        tuned_stages: The number of final stages that are trained. A value above `len(widths)`
            includes the stem, and 0 trains only the head.
        widths: The channel count of each stage. Must match the weights.
        units: The number of residual blocks per stage. Must match the weights.
    """

    weights: str = _DEFAULT_REPOSITORY
    tuned_stages: int = 0
    widths: Sequence[int] = (64, 128, 256, 512)
    units: int = 2

    is_memory_bound = True

    def setup(self) -> None:
        """Create the head with zero weights: few examples would not overwrite random ones."""
        self.logits = Dense(self.num_classes, kernel_init=nn.initializers.zeros)

    @nn.compact
    def compute_pooled_outputs(self, images: jax.Array) -> list[jax.Array]:
        """Apply global average pooling to the output of every residual block.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].

        Returns:
            One array of shape (N, channels) per block, in order.

        Raises:
            UsageError: If C is not 1 or 3.
        """
        channels = images.shape[-1]
        if channels not in (1, 3):
            raise UsageError(
                f"pretrained_resnet18 requires images with 1 or 3 channels, got {channels}."
            )
        builder = LayerBuilder(self, self.precision, train=False)
        x = (images - _IMAGENET_MEAN) / _IMAGENET_STDDEV
        x = builder.apply_conv(x, self.widths[0], kernel_size=7, stride=2, name="stem")
        x = builder.apply_batch_norm(x, name="stem_norm")
        x = nn.relu(max_pool_3x3(x, 2))
        config = make_resnet18_config(self.widths, self.units)
        feature_maps = config.compute_feature_maps(builder, x)
        return [apply_global_average_pool(feature_map) for feature_map in feature_maps]

    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Concatenate the normalized pooled outputs of all blocks.

        The last block alone lacks the color and texture information that ImageNet classification
        does not need. A square root compresses the strongest channels, and centering removes the
        component that all images have in common.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1], with 1 or 3 channels.
            train: Unused, because BatchNorm always uses its pretrained statistics.

        Returns:
            Features of shape (N, units * sum(widths)). Each block's segment has unit L2 norm.
        """
        block_features = []
        for pooled_output in self.compute_pooled_outputs(images):
            compressed = jnp.sqrt(pooled_output + 1e-4)
            block_features.append(normalize_l2(compressed - compressed.mean(-1, keepdims=True)))
        return jnp.concatenate(block_features, axis=-1)

    @nn.nowrap
    def is_layer_frozen(self, layer_name: str) -> bool:
        """Return whether a layer is excluded from training.

        Args:
            layer_name: A top-level key of the `params` collection.

        Returns:
            False for the head and the last `tuned_stages` stages, and True otherwise.
        """
        if layer_name == "logits":
            return False
        stage_match = re.match(r"stage(?P<index>\d+)", layer_name)
        stage_index = int(stage_match["index"]) if stage_match else -1  # The stem precedes stage 0.
        return stage_index < len(self.widths) - self.tuned_stages

    @nn.nowrap
    def load_pretrained_variables(self) -> dict[str, PyTree]:
        """Load `weights`, and download them first if they are a repository that is not cached.

        Returns:
            The collections `params` and `batch_stats` as float32 arrays, without the head.

        Raises:
            UsageError: If the weights cannot be downloaded or read, or if the `pretrained` extra is
                not installed.
        """
        advice = "Install icnjax's pretrained extra; the preset photos_scratch needs no weights."
        with wrap_read_errors(self.weights, advice):
            from safetensors.numpy import load_file

        weights_path = _resolve_weights_path(self.weights)
        with wrap_read_errors(weights_path):
            tensors = load_file(weights_path)
        return _convert_pytorch_tensors(tensors)


def _convert_pytorch_tensors(tensors: dict[str, np.ndarray]) -> dict[str, PyTree]:
    """Convert a PyTorch state dict to Flax variables, skipping the head and unknown tensors."""
    variables = {}
    for tensor_name, tensor in tensors.items():
        match = _TENSOR_NAME_PATTERN.fullmatch(tensor_name)
        if match is None or match["parameter"] not in _COLLECTION_AND_VARIABLE_NAMES:
            continue
        if match["stage_number"] is None:
            scope_path = []
            layer_name = _STEM_LAYER_NAMES.get(match["layer"])
        else:
            scope_path = [f"stage{int(match['stage_number']) - 1}_unit{match['block_index']}"]
            layer_name = _BLOCK_LAYER_NAMES.get(match["layer"])
        if layer_name is None:
            continue
        collection, variable_name = _COLLECTION_AND_VARIABLE_NAMES[match["parameter"]]
        if tensor.ndim == 4:
            variable_name = "kernel"
            tensor = tensor.transpose(2, 3, 1, 0)  # OIHW to HWIO
        variables[collection, *scope_path, layer_name, variable_name] = tensor.astype(np.float32)
    return traverse_util.unflatten_dict(variables)


def _resolve_weights_path(weights: str) -> Path:
    """Interpret `weights` as a local path, or otherwise as a repository on the Hugging Face Hub."""
    path = Path(weights).expanduser()
    if path.is_dir():
        return path / _WEIGHTS_FILE_NAME
    if path.exists() or path.suffix.lower() == ".safetensors":
        return path
    advice = "With no network, set weights to a local safetensors file, or use photos_scratch."
    with wrap_read_errors(f"{weights} from the Hugging Face hub", advice):
        repository, _, revision = weights.partition("@")
        return _fetch_hub_weights(repository, revision or None)


def _fetch_hub_weights(repository: str, revision: str | None) -> Path:
    """Return the cached weights file of a repository, after downloading it if necessary."""
    import huggingface_hub

    is_default = repository == _DEFAULT_REPOSITORY and revision is None
    if is_default:
        revision = _DEFAULT_REVISION
    # Querying the Hub again is slow, and a branch that has moved would change the results of a run.
    cached_path = _find_cached_weights(repository, revision)
    if cached_path is not None:
        return cached_path
    if is_default:
        # The cache may hold the same file under another commit, such as one that edited the README.
        cached_path = _find_cached_weights(repository, "main")
        if cached_path is not None and _compute_sha256(cached_path) == _DEFAULT_WEIGHTS_SHA256:
            return cached_path
    return Path(huggingface_hub.hf_hub_download(repository, _WEIGHTS_FILE_NAME, revision=revision))


def _find_cached_weights(repository: str, revision: str | None) -> Path | None:
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS_FILE_NAME, revision=revision)
    return Path(path) if isinstance(path, str) else None


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
