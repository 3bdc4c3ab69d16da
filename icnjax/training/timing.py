"""Wall-clock timing that separates compilation from execution."""

import contextlib
import time
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def measure_time() -> Iterator[dict[str, float]]:
    """Measure the duration of a `with` block.

    Yields:
        A dictionary that is filled when the block completes: `compile_seconds` is the time that
        JAX spent on tracing and compiling, and `seconds` is the remaining time.
    """
    compile_intervals: list[tuple[float, float]] = []

    def record_event(event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            compile_intervals.append((start_time, end_time))

    durations: dict[str, float] = {}
    block_start_time = time.perf_counter()
    jax.monitoring.register_event_time_span_listener(record_event)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_time_span_listener(record_event)
    compile_seconds = _compute_union_length(compile_intervals)  # Traces nest, so they overlap.
    durations["seconds"] = max(time.perf_counter() - block_start_time - compile_seconds, 0)
    durations["compile_seconds"] = compile_seconds


def _compute_union_length(intervals: list[tuple[float, float]]) -> float:
    length = 0.0
    covered_until = 0.0
    for start, end in sorted(intervals):
        length += max(end - max(start, covered_until), 0)
        covered_until = max(covered_until, end)
    return length
