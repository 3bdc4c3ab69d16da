"""Run the Linen loop of docs/custom_training_loop.md on 500 MNIST labels, with and without ICN.

The code is read from the page, so the figures describe exactly what it shows. Each seed samples its
own 500 images. With `--validation`, the error is measured on 10,000 training images
outside those 500, for choosing settings, and no file is written.
"""

import argparse
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from result_files import format_mean_and_stddev, write_json_rows

import icnjax
from icnjax.data import LabeledImages
from icnjax.ops import convert_to_float

PAGE_PATH = Path(__file__).parents[1] / "docs" / "custom_training_loop.md"
RESULT_PATH = Path(__file__).parent / "results" / "custom_loop.json"
TRAIN_SIZE = 500
VALIDATION_SIZE = 10_000
EVALUATION_BATCH_SIZE = 500

type LogitsFunction = Callable[[jax.Array], jax.Array]


def load_training_function() -> Callable[..., LogitsFunction]:
    """Execute the page's Python blocks up to the one that defines `train_linen`."""
    namespace: dict = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE_PATH.read_text(), re.DOTALL):
        exec(block, namespace)
        if "train_linen" in namespace:
            break
    return namespace["train_linen"]


def select_validation_images(train: LabeledImages) -> LabeledImages:
    """Select MNIST training images that are not in `train`."""
    all_images = icnjax.data.load("mnist").train
    used_images = {image.tobytes() for image in train.images}
    is_unused = [image.tobytes() not in used_images for image in all_images.images]
    return all_images.select(np.flatnonzero(is_unused)[:VALIDATION_SIZE])


def compute_error_percent(logits_fn: LogitsFunction, examples: LabeledImages) -> float:
    """Compute the percentage of misclassified examples."""
    images = convert_to_float(examples.images)
    logits = jax.lax.map(
        lambda image: logits_fn(image[None])[0], images, batch_size=EVALUATION_BATCH_SIZE
    )
    return 100 * float(np.mean(np.argmax(logits, -1) != examples.labels))


def main() -> None:
    """Train for every seed, print the errors, and write the result file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()

    train_linen = load_training_function()
    results: dict[str, dict[str, list]] = {
        name: {"seeds": arguments.seeds, "error_percent": []} for name in ("plain", "icn")
    }
    for seed in arguments.seeds:
        dataset = icnjax.data.load("mnist", train_size=TRAIN_SIZE, seed=seed)
        images = jnp.asarray(convert_to_float(dataset.train.images))
        labels = jnp.asarray(dataset.train.labels)
        held_out = select_validation_images(dataset.train) if arguments.validation else dataset.test
        for name, result in results.items():
            logits_fn = train_linen(images, labels, use_icn=name == "icn", seed=seed)
            error_percent = compute_error_percent(logits_fn, held_out)
            result["error_percent"].append(round(error_percent, 2))
            print(f"seed {seed}, {name}: {error_percent:.2f}% error", flush=True)

    for name, result in results.items():
        print(f"{name}: {format_mean_and_stddev(result['error_percent'], 2)}% error")
    plain_error = statistics.mean(results["plain"]["error_percent"])
    icn_error = statistics.mean(results["icn"]["error_percent"])
    print(f"ICN makes {1 - icn_error / plain_error:.0%} fewer errors.")
    if not arguments.validation:
        write_json_rows(RESULT_PATH, results)


if __name__ == "__main__":
    main()
