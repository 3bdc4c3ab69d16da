"""Deep belief networks: scikit-learn's RBMs, pretrained layer by layer and then fine-tuned."""

import numpy as np
from sklearn.neural_network import BernoulliRBM, MLPClassifier

from icnjax.data import Dataset

PATCH_SIZE = 5
POOLED_GRID_SIZE = 4
RBM_LEARNING_RATE = 0.03
BATCH_SIZE = 64
PATCH_SOURCE_IMAGE_COUNT = 2000
MAX_TRAINING_PATCHES = 100_000
FEATURE_BATCH_SIZE = 100


def extract_patches(images: np.ndarray) -> np.ndarray:
    """Extract every patch of uint8 NHWC images, as contrast-normalized rows in [0, 1]."""
    windows = np.lib.stride_tricks.sliding_window_view(images, (PATCH_SIZE, PATCH_SIZE), (1, 2))
    patches = windows.reshape(-1, PATCH_SIZE**2 * images.shape[-1]) / np.float32(255)
    # Binary units can model contrast only if the mean brightness does not dominate.
    return (0.5 + 4 * (patches - patches.mean(axis=-1, keepdims=True))).clip(0, 1)


def fit_patch_rbm(seed: int, images: np.ndarray, unit_count: int) -> BernoulliRBM:
    """Fit one RBM to a random sample of patches."""
    rbm = BernoulliRBM(
        unit_count, learning_rate=RBM_LEARNING_RATE, batch_size=BATCH_SIZE, random_state=seed
    )
    patches = extract_patches(images[:PATCH_SOURCE_IMAGE_COUNT])
    return rbm.fit(np.random.default_rng(seed).permutation(patches)[:MAX_TRAINING_PATCHES])


def compute_convolutional_features(rbm: BernoulliRBM, images: np.ndarray) -> np.ndarray:
    """Apply a patch RBM at every position, and max-pool its activations over a coarse grid."""
    cell_size = (images.shape[1] - PATCH_SIZE + 1) // POOLED_GRID_SIZE
    pooling_shape = (POOLED_GRID_SIZE, cell_size, POOLED_GRID_SIZE, cell_size, rbm.n_components)
    features = []
    for start in range(0, len(images), FEATURE_BATCH_SIZE):
        batch = images[start : start + FEATURE_BATCH_SIZE]
        activations = rbm.transform(extract_patches(batch)).reshape(-1, *pooling_shape)
        features.append(activations.max(axis=(2, 4)).reshape(len(batch), -1))
    return np.concatenate(features)


def flatten_images(images: np.ndarray) -> np.ndarray:
    """Convert uint8 images to rows in [0, 1]."""
    return images.reshape(len(images), -1) / np.float32(255)


def measure_test_accuracy(
    seed: int, dataset: Dataset, *, is_full_size: bool, is_convolutional: bool
) -> float:
    """Train a deep belief network, and return its test accuracy in [0, 1]."""
    train, test = dataset.train, dataset.test
    assert test is not None
    train_images, test_images = np.asarray(train.images), np.asarray(test.images)
    widths = [500, 500, 2000] if is_full_size else [256, 256]
    if is_convolutional:
        patch_rbm = fit_patch_rbm(seed, train_images, unit_count=256 if is_full_size else 64)
        train_features = compute_convolutional_features(patch_rbm, train_images)
        test_features = compute_convolutional_features(patch_rbm, test_images)
        widths = widths[:1]
    else:
        train_features, test_features = flatten_images(train_images), flatten_images(test_images)

    network = MLPClassifier(widths, "logistic", batch_size=BATCH_SIZE, random_state=seed)
    # One update allocates the weights, which the RBMs' weights then overwrite.
    network.partial_fit(
        train_features[:BATCH_SIZE], train.labels[:BATCH_SIZE], classes=np.unique(train.labels)
    )
    activations = train_features
    for layer_index, width in enumerate(widths):
        rbm = BernoulliRBM(width, learning_rate=RBM_LEARNING_RATE, n_iter=30, random_state=seed)
        activations = rbm.fit_transform(activations)
        network.coefs_[layer_index][:] = rbm.components_.T
        network.intercepts_[layer_index][:] = rbm.intercept_hidden_
    epoch_count = 30 if is_full_size else 100
    for _ in range(epoch_count):
        network.partial_fit(train_features, train.labels)
    return network.score(test_features, test.labels)
