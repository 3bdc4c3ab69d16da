"""Progress on stderr: one line for each round and, on a terminal, a progress bar."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from icnjax.errors import format_list

_METRIC_FORMATS = {
    "loss": "loss {:.3f}",
    "train_accuracy": "train {:.1%}",
    "validation_accuracy": "validation {:.1%}",
    "validation_map": "mean AP {:.3f}",
    "chain_success": "chains {:.0%}",
    "chain_steps": "in {:.0f} steps",
    "real_logit": "logits real {:.1f}",
    "synthetic_logit": "synthetic {:.1f}",
    "seconds": "{:.1f} s",
}


class ProgressReporter:
    """Prints progress and warnings to stderr.

    Args:
        show_progress: Whether to print progress. Warnings are printed in either case.
    """

    def __init__(self, show_progress: bool) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._show_progress = show_progress
        self._printed_warnings: set[str] = set()
        self._progress_bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=self._console,
            transient=True,
            disable=not (show_progress and self._console.is_terminal),
        )
        self._task_id = self._progress_bar.add_task("Training", total=None)

    @contextlib.contextmanager
    def track_steps(self, total_steps: int) -> Iterator[None]:
        """Display the progress bar during a `with` block.

        Args:
            total_steps: The number of updates in the complete run.

        Yields:
            None.
        """
        self._progress_bar.update(self._task_id, total=total_steps)
        with self._progress_bar:
            yield

    def set_completed_steps(self, step_count: int) -> None:
        """Update the progress bar.

        Args:
            step_count: The number of updates since the start of the run.
        """
        self._progress_bar.update(self._task_id, completed=step_count)

    def log(self, message: str) -> None:
        """Print a line, unless progress is disabled.

        Args:
            message: The line, which is not interpreted as markup.
        """
        if self._show_progress:
            self._console.print(message)

    def log_skipped_paths(self, paths: Sequence[Path]) -> None:
        """Log the first few names of the skipped input paths, if there are any.

        Args:
            paths: The paths that were not used as images.
        """
        if paths:
            names = format_list([path.name for path in paths], max_count=5)
            self.log(f"Skipped paths: {names}.")

    def log_round(self, metrics: Mapping[str, float], round_count: int) -> None:
        """Log the main metrics of a completed round.

        Args:
            metrics: The round's metrics, including its number, `round`.
            round_count: The number of rounds in the complete run.
        """
        columns = [
            template.format(metrics[name])
            for name, template in _METRIC_FORMATS.items()
            if name in metrics
        ]
        width = len(str(round_count))
        self.log(f"round {metrics['round']:>{width}}/{round_count}  " + "  ".join(columns))

    def warn(self, message: str) -> None:
        """Print a warning, unless this reporter has printed the same one before.

        Args:
            message: The text after "Warning: ".
        """
        if message not in self._printed_warnings:
            self._printed_warnings.add(message)
            self._console.print(f"Warning: {message}", style="yellow")
