"""Compare architecture search with random search, on a synthetic reward and on CIFAR-10.

Searches are stored under runs/search, so an interrupted experiment resumes.
"""

import argparse
import json
import math
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path

from result_files import RESULTS_DIRECTORY, JsonObject

import icnjax
from icnjax.models.nas_cnn import PUBLISHED_LAYERS, NasLayer

OUTPUT_DIRECTORY = RESULTS_DIRECTORY / "search"
RUNS_DIRECTORY = Path("runs/search")
SEED_COUNTS = {"known": 3, "cifar10": 1}


def compute_architecture_similarity(layers: Sequence[str]) -> float:
    """Compute the fraction of a child network's decisions that match the paper's architecture."""
    matches = []
    layer_pairs = zip(layers, PUBLISHED_LAYERS, strict=False)
    for number, (layer_spec, target_spec) in enumerate(layer_pairs, start=1):
        layer, target = NasLayer.parse(layer_spec, number), NasLayer.parse(target_spec, number)
        matches.append(layer.height == target.height)
        matches.append(layer.width == target.width)
        matches.append(layer.filters == target.filters)
        for input_number in range(1, number):
            matches.append(
                (input_number in layer.input_layers) == (input_number in target.input_layers)
            )
    return statistics.mean(matches)


def run_search(name: str, seed: int) -> JsonObject:
    """Run one search, and summarize the rewards of the controller and of random search."""
    if name == "known":
        config = icnjax.configs.defaults()
        config.search.update(children=1600, learning_rate=0.002)
        reward = compute_architecture_similarity
    else:
        config = icnjax.configs.get("search_small")
        reward = None
    config.seed = seed
    workdir = RUNS_DIRECTORY / f"{name}_{seed}"
    result = icnjax.search(config, workdir, reward=reward, progress=reward is None)
    if seed == 0:
        shutil.copy(workdir / "progress.png", OUTPUT_DIRECTORY / f"{name}.png")

    summary: JsonObject = {
        "winner": result.winner.layers,
        "seconds": round(sum(child.seconds for child in result.children)),
    }
    for strategy in ("controller", "random"):
        scores = [100 * child.accuracy for child in result.children if child.by == strategy]
        quarter_length = math.ceil(len(scores) / 4)
        summary[strategy] = {
            "best": round(max(scores), 2),
            "last_quarter": round(statistics.mean(scores[-quarter_length:]), 2),
        }
    return summary


def main() -> None:
    """Run the selected searches, and write and print a JSON line for each seed."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=SEED_COUNTS, default=list(SEED_COUNTS))
    options = parser.parse_args()
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name in options.only:
        summaries = [run_search(name, seed) for seed in range(SEED_COUNTS[name])]
        lines = ",\n".join(f" {json.dumps(summary)}" for summary in summaries)
        (OUTPUT_DIRECTORY / f"{name}.json").write_text(f"[\n{lines}\n]\n")
        print(lines)


if __name__ == "__main__":
    main()
