"""`icnjax bench layers`: time convolutions of many shapes, to find any that is unusually slow."""

import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from icnjax.applications.benchmarking import (
    ResultRow,
    ResultTable,
    measure_median_seconds,
    prepare_result_files,
    save_results,
)
from icnjax.checks import check_integer
from icnjax.errors import UsageError
from icnjax.ops import conv2d
from icnjax.ops.dtypes import get_compute_dtype
from icnjax.reporting.benchmark_plots import plot_layer_benchmark

type BinaryFunction = Callable[[jax.Array, jax.Array], jax.Array]

MAX_BATCH_SIZE = 1024
_TIMED_ITERATIONS = 4

_COLUMN_TITLES = {
    "shape": "Shape",
    "pass": "Pass",
    "ms": "Alone (ms)",
    "loop_ms": "In a loop (ms)",
    "floor_ms": "Floor (ms)",
    "over_floor": "Slower of the two over floor",
}
_XLA_COLUMN_TITLES = {"stock_loop_ms": "Stock, in a loop (ms)"}


class ConvShape(NamedTuple):
    """The shape of a convolution with "SAME" padding. `str` gives its name in the results.

    Attributes:
        image_size: The height and width of the input.
        input_channels: The number of input channels.
        output_channels: The number of output channels.
        kernel_size: The height and width of the kernel.
        stride: The stride along both spatial axes.
        groups: The number of channel groups.
    """

    image_size: int
    input_channels: int
    output_channels: int
    kernel_size: tuple[int, int]
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        kernel_height, kernel_width = self.kernel_size
        name = (
            f"{kernel_height}x{kernel_width}/{self.stride} at {self.image_size}px, "
            f"{self.input_channels} to {self.output_channels}"
        )
        if self.groups == 1:
            return name
        if self.groups == self.input_channels:
            return f"{name} depthwise"
        return f"{name} in {self.groups} groups"


CONV_SHAPES = (
    ConvShape(14, 64, 128, (5, 5), stride=2),
    ConvShape(7, 128, 256, (5, 5), stride=2),
    ConvShape(4, 256, 512, (5, 5), stride=2),
    ConvShape(28, 1, 64, (5, 5), stride=2),
    ConvShape(32, 3, 16, (3, 3)),
    ConvShape(112, 3, 64, (7, 7), stride=2),
    ConvShape(64, 16, 16, (3, 3)),
    ConvShape(32, 16, 16, (3, 3)),
    ConvShape(16, 32, 32, (3, 3)),
    ConvShape(8, 64, 64, (3, 3)),
    ConvShape(2, 256, 256, (3, 3)),
    ConvShape(16, 128, 12, (3, 3)),
    ConvShape(32, 16, 32, (3, 3), stride=2),
    ConvShape(16, 32, 64, (5, 5)),
    ConvShape(4, 32, 64, (5, 5)),
    ConvShape(16, 64, 256, (1, 1)),
    ConvShape(16, 64, 256, (1, 1), stride=2),
    ConvShape(17, 64, 64, (1, 7)),
    ConvShape(17, 64, 64, (7, 1)),
    ConvShape(17, 64, 64, (7, 7)),
    ConvShape(32, 64, 64, (3, 3), groups=64),
    ConvShape(32, 64, 64, (3, 3), stride=2, groups=64),
    ConvShape(16, 128, 128, (3, 3), groups=4),
    ConvShape(16, 128, 128, (3, 3), groups=32),
)


class _PeakThroughput(NamedTuple):
    """The two rates of a roofline model. The field names are keys of `layers.json`."""

    multiply_adds_per_second: float
    elements_per_second: float


class _Workload(NamedTuple):
    function: BinaryFunction
    operands: tuple[jax.Array, jax.Array]


def bench_layers(
    out: str | Path,
    *,
    only: str = "",
    batch_size: int = 32,
    precision: str = "auto",
    stock: bool = False,
    overwrite: bool = False,
) -> ResultTable:
    """Time the forward pass and both gradients of `ops.conv2d` for each of `CONV_SHAPES`.

    Each pass is timed as a standalone program and inside a compiled loop. The slower of the two
    is compared with a roofline lower bound, which is measured on the same device.

    Args:
        out: The directory for `layers.md`, `layers.json` and `layers.png`.
        only: Selects the shapes whose name contains this text, such as "1x7".
        batch_size: The number of images, in [1, 1024].
        precision: The compute dtype: "auto", "float32" or "bfloat16".
        stock: Whether to time `lax.conv_general_dilated` inside a loop too.
        overwrite: Whether to replace result files that icnjax did not write, or that were edited.

    Returns:
        One row for each shape and pass, and the Markdown table.

    Raises:
        UsageError: If `only` matches no shape, if `batch_size` or `precision` is invalid, or if
            the results would replace a user's file and `overwrite` is false.
    """
    dtype = get_compute_dtype(precision)
    shapes = [shape for shape in CONV_SHAPES if only in str(shape)]
    if not shapes:
        raise UsageError(
            f"only must be part of a shape name such as {str(CONV_SHAPES[0])!r}, got {only!r}."
        )
    check_integer("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    result_files = prepare_result_files(out, "layers", overwrite=overwrite)

    throughput = _measure_peak_throughput(dtype)
    rows = []
    for shape in shapes:
        print(f"Timing {shape}.", file=sys.stderr)
        rows += _measure_shape(shape, batch_size, dtype, throughput, include_xla=stock)

    settings = {
        "batch_size": batch_size,
        "precision": jnp.dtype(dtype).name,
        **throughput._asdict(),
    }
    return save_results(
        result_files,
        rows,
        column_titles=(_COLUMN_TITLES | _XLA_COLUMN_TITLES) if stock else _COLUMN_TITLES,
        settings=settings,
        plot_png=plot_layer_benchmark(rows),
    )


def _measure_peak_throughput(dtype: DTypeLike) -> _PeakThroughput:
    """Time a large matrix product, and an elementwise read and write of a large array."""
    matrix_size = 1024 if jax.default_backend() == "cpu" else 8192
    matrix = jnp.ones((matrix_size, matrix_size), dtype)
    vector = jnp.ones(8 * matrix_size**2)
    matmul = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
    matmul_seconds = _measure_seconds_in_loop(_Workload(matmul, (matrix, matrix)))
    scaling_seconds = _measure_seconds_in_loop(_Workload(jnp.multiply, (vector, jnp.ones(()))))
    return _PeakThroughput(
        multiply_adds_per_second=matrix_size**3 / matmul_seconds,
        elements_per_second=2 * vector.size / scaling_seconds,
    )


def _measure_standalone_seconds(workload: _Workload) -> float:
    compiled_function = jax.jit(workload.function)
    _, seconds = measure_median_seconds(lambda: compiled_function(*workload.operands))
    return seconds


def _measure_seconds_in_loop(workload: _Workload) -> float:
    """Return the duration of one iteration of `workload` inside a compiled loop."""
    type LoopState = tuple[list[jax.Array], jax.Array]

    def run_iteration(_: int, state: LoopState) -> LoopState:
        # Both operands depend on the previous result, so XLA cannot hoist work out of the loop.
        operands, result = state
        feedback = jnp.tanh(result[(0,) * result.ndim])
        operands = [x.at[(0,) * x.ndim].set(feedback.astype(x.dtype)) for x in operands]
        return operands, workload.function(*operands)

    @jax.jit
    def run_loop(operands: list[jax.Array], iteration_count: int) -> jax.Array:
        initial_result = jnp.zeros_like(jax.eval_shape(workload.function, *operands))
        _, result = lax.fori_loop(0, iteration_count, run_iteration, (operands, initial_result))
        return result

    # The difference cancels the setup cost of the loop, unless timing noise makes it negative.
    operands = list(workload.operands)
    _, short_seconds = measure_median_seconds(lambda: run_loop(operands, 1))
    _, long_seconds = measure_median_seconds(lambda: run_loop(operands, 1 + _TIMED_ITERATIONS))
    if long_seconds > short_seconds:
        return (long_seconds - short_seconds) / _TIMED_ITERATIONS
    return long_seconds / (1 + _TIMED_ITERATIONS)


def _build_pass_workloads(
    convolve: BinaryFunction, inputs: jax.Array, kernel: jax.Array, cotangent: jax.Array
) -> dict[str, _Workload]:
    """Return the forward pass and the two backward passes of `convolve`, keyed by pass name."""

    def compute_input_gradient(cotangent: jax.Array, kernel: jax.Array) -> jax.Array:
        _, pullback = jax.vjp(lambda inputs: convolve(inputs, kernel), jnp.zeros(inputs.shape))
        (gradient,) = pullback(cotangent)
        return gradient

    def compute_kernel_gradient(inputs: jax.Array, cotangent: jax.Array) -> jax.Array:
        _, pullback = jax.vjp(lambda kernel: convolve(inputs, kernel), jnp.zeros(kernel.shape))
        (gradient,) = pullback(cotangent)
        return gradient

    return {
        "forward": _Workload(convolve, (inputs, kernel)),
        "input_gradient": _Workload(compute_input_gradient, (cotangent, kernel)),
        "kernel_gradient": _Workload(compute_kernel_gradient, (inputs, cotangent)),
    }


def _measure_shape(
    shape: ConvShape,
    batch_size: int,
    dtype: DTypeLike,
    throughput: _PeakThroughput,
    *,
    include_xla: bool,
) -> list[ResultRow]:
    """Return one result row for each pass of the convolution `shape`."""
    strides = (shape.stride, shape.stride)
    convolve = functools.partial(conv2d, strides=strides, groups=shape.groups, dtype=dtype)
    convolve_with_xla = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=shape.groups,
    )
    inputs = jnp.ones((batch_size, shape.image_size, shape.image_size, shape.input_channels))
    channels_per_group = shape.input_channels // shape.groups
    kernel = jnp.ones((*shape.kernel_size, channels_per_group, shape.output_channels))
    cotangent = jnp.ones_like(jax.eval_shape(convolve, inputs, kernel))

    multiply_add_count = math.prod(cotangent.shape[:3]) * kernel.size
    element_count = inputs.size + kernel.size + cotangent.size
    roofline_seconds = max(
        multiply_add_count / throughput.multiply_adds_per_second,
        element_count / throughput.elements_per_second,
    )

    workloads = _build_pass_workloads(convolve, inputs, kernel, cotangent)
    xla_workloads = _build_pass_workloads(convolve_with_xla, inputs, kernel, cotangent)
    rows = []
    for pass_name, workload in workloads.items():
        standalone_seconds = _measure_standalone_seconds(workload)
        loop_seconds = _measure_seconds_in_loop(workload)
        row: ResultRow = {
            "shape": str(shape),
            "pass": pass_name,
            "ms": _convert_to_milliseconds(standalone_seconds),
            "loop_ms": _convert_to_milliseconds(loop_seconds),
            "floor_ms": _convert_to_milliseconds(roofline_seconds),
        }
        if include_xla:
            xla_seconds = _measure_seconds_in_loop(xla_workloads[pass_name])
            row["stock_loop_ms"] = _convert_to_milliseconds(xla_seconds)
        row["over_floor"] = round(max(standalone_seconds, loop_seconds) / roofline_seconds, 1)
        rows.append(row)
    return rows


def _convert_to_milliseconds(seconds: float) -> float:
    return round(1e3 * seconds, 3)
