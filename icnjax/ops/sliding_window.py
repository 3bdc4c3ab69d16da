"""Index tables of a sliding window, computed with NumPy while a convolution is traced."""

import itertools
from typing import NamedTuple

import numpy as np


class WindowAxis(NamedTuple):
    """A sliding window along one image axis.

    Attributes:
        size: The number of input pixels.
        kernel_size: The number of kernel offsets.
        stride: The distance in pixels between consecutive windows.
        dilation: The distance in pixels between consecutive kernel offsets.
        padding: The number of zeros before and after the input. A negative number crops it.
    """

    size: int
    kernel_size: int
    stride: int
    dilation: int
    padding: tuple[int, int]

    @property
    def dilated_kernel_size(self) -> int:
        """The number of pixels that one window spans."""
        return (self.kernel_size - 1) * self.dilation + 1

    @property
    def output_size(self) -> int:
        """The number of windows."""
        padded_size = self.size + sum(self.padding)
        return max((padded_size - self.dilated_kernel_size) // self.stride + 1, 0)

    def get_input_indices(self) -> np.ndarray:
        """Get the input pixel that each output reads at each kernel offset.

        Returns:
            Integers of shape (output_size, kernel_size). Those outside [0, size) are padding.
        """
        starts = np.arange(self.output_size) * self.stride - self.padding[0]
        return starts[:, None] + np.arange(self.kernel_size) * self.dilation

    def get_valid_mask(self) -> np.ndarray:
        """Get the entries of `get_input_indices` that are not padding.

        Returns:
            Booleans of shape (output_size, kernel_size).
        """
        input_indices = self.get_input_indices()
        return (input_indices >= 0) & (input_indices < self.size)

    def get_output_indices(self) -> np.ndarray:
        """Get the output that reads each input pixel at each kernel offset.

        Returns:
            Integers of shape (size, kernel_size), with -1 where there is no such output.
        """
        output_indices = np.full((self.size, self.kernel_size), -1)
        outputs, offsets = np.nonzero(self.get_valid_mask())
        output_indices[self.get_input_indices()[outputs, offsets], offsets] = outputs
        return output_indices

    def get_kernel_gradient_axis(self) -> WindowAxis:
        """Get the window that slides the output gradient over the input.

        Returns:
            A window with one output for each kernel offset of this one.
        """
        last_index = int(self.get_input_indices()[-1, -1])
        return WindowAxis(
            size=self.size,
            kernel_size=self.output_size,
            stride=self.dilation,
            dilation=self.stride,
            padding=(self.padding[0], last_index + 1 - self.size),
        )

    def get_input_gradient_axis(self) -> WindowAxis:
        """Get the window that slides the flipped kernel over the output gradient, at stride 1.

        Returns:
            A window with one output for each input pixel of this one.
        """
        before, after = (self.dilated_kernel_size - 1 - width for width in self.padding)
        return self._replace(size=self.output_size, stride=1, padding=(before, after))


type WindowAxes = tuple[WindowAxis, WindowAxis]
"""The window along the rows, and the window along the columns."""


class Span(NamedTuple):
    """Consecutive outputs along one axis that use the same kernel offsets.

    Attributes:
        output_indices: The outputs, of shape (O,).
        kernel_offsets: The kernel offsets, of shape (K,).
        input_indices: The pixel that each output reads at each offset, of shape (O, K).
    """

    output_indices: np.ndarray
    kernel_offsets: np.ndarray
    input_indices: np.ndarray


def build_padded_span(axis: WindowAxis) -> Span:
    """Build one span of all the outputs.

    Args:
        axis: The sliding window.

    Returns:
        A span whose `input_indices` refer to the input after padding.
    """
    return Span(
        output_indices=np.arange(axis.output_size),
        kernel_offsets=np.arange(axis.kernel_size),
        input_indices=axis.get_input_indices() + max(axis.padding[0], 0),
    )


def build_unpadded_spans(axis: WindowAxis) -> list[Span]:
    """Group the outputs into spans that read no padding.

    Args:
        axis: The sliding window. Each of its outputs must read at least one input pixel.

    Returns:
        The spans, in the order of their outputs.
    """
    input_indices, is_valid = axis.get_input_indices(), axis.get_valid_mask()

    def get_valid_offsets(output_index: int) -> tuple[int, ...]:
        return tuple(np.flatnonzero(is_valid[output_index]))

    spans = []
    for offsets, group in itertools.groupby(range(axis.output_size), get_valid_offsets):
        output_indices, kernel_offsets = np.array(list(group)), np.array(offsets)
        span_inputs = input_indices[np.ix_(output_indices, kernel_offsets)]
        spans.append(Span(output_indices, kernel_offsets, span_inputs))
    return spans
