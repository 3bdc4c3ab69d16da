"""Resumable cross-validation: each image is evaluated by a classifier trained without it."""

from collections.abc import Callable, Sequence

import numpy as np

from icnjax import cluster
from icnjax.data.splits import TRAIN_ONLY
from icnjax.progress import ProgressReporter
from icnjax.storage.run_directory import RunDirectory, get_fold_results_file
from icnjax.training.timing import measure_time

type FoldEvaluator = Callable[[np.ndarray], Sequence[np.ndarray]]


def cross_validate(
    run_directory: RunDirectory,
    reporter: ProgressReporter,
    fold_indices: np.ndarray,
    rounds: int,
    evaluate_fold: FoldEvaluator,
) -> dict[str, np.ndarray]:
    """Evaluate each fold whose results are not stored yet, and combine the results of all folds.

    Args:
        run_directory: The directory that stores each fold's results.
        reporter: Receives one line for each evaluated fold.
        fold_indices: The fold of each training image, or `TRAIN_ONLY`, of shape (N,).
        rounds: The number of training rounds. Results for another number are not reused.
        evaluate_fold: Receives a boolean mask of the held-out images, trains on the others, and
            returns the logits and the familiarity of the held-out images.

    Returns:
        The indices (`rows`), `logits` and `familiarity` of all held-out images, and the `seconds`
        and `compile_seconds` of each fold.
    """
    folds = np.unique(fold_indices[fold_indices != TRAIN_ONLY])
    fold_results = []
    for position, fold in enumerate(folds, start=1):
        file_name = get_fold_results_file(fold, rounds)
        if not cluster.run_on_primary(run_directory.has_file, file_name):
            is_held_out = fold_indices == fold
            with measure_time() as durations:
                logits, familiarity = evaluate_fold(is_held_out)
            # Format 1: these keys are stored.
            arrays = {
                "rows": np.flatnonzero(is_held_out),
                "logits": logits,
                "familiarity": familiarity,
                "seconds": np.array([durations["seconds"]]),
                "compile_seconds": np.array([durations["compile_seconds"]]),
            }
            cluster.run_on_primary(run_directory.write_arrays, file_name, arrays)
            reporter.log(f"fold {position}/{len(folds)}  {durations['seconds']:.1f} s")
        fold_results.append(cluster.run_on_primary(run_directory.read_arrays, file_name))
    return {
        name: np.concatenate([results[name] for results in fold_results])
        for name in fold_results[0]
    }
