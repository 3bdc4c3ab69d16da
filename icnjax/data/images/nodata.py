"""Finding the samples that mark missing data in a high-bit-depth image."""

import numpy as np

_CONVENTIONAL_NODATA_VALUES = (-9999, -32767, -32768, -99999)
_MAX_VALID_MAGNITUDE = 1e30  # The extremes of float32 and float64 are common nodata values.


def fill_nodata(samples: np.ndarray, nodata: float | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Replace missing samples, so that they affect neither resampling nor the intensity range.

    Args:
        samples: The color samples of an image, of shape (H, W, C).
        nodata: The value that the file declares as missing, if any. NaN and infinities are always
            missing, and so is a conventional value, such as -9999, that lies far below all others.

    Returns:
        The samples, and a mask of shape (H, W) that is true where any channel has data. If no
        sample is missing, they are `samples` and None. If all are, the samples are NaN.
    """
    is_missing = _find_missing_samples(samples, nodata)
    if not is_missing.any():
        return samples, None
    has_data = ~is_missing.all(axis=-1)
    valid_values = samples[~is_missing]
    if valid_values.size == 0:
        return np.full(samples.shape, np.nan, np.float32), has_data
    # In one channel of a pixel, the nodata value may also be a valid black or white.
    filled = np.fmin(np.fmax(samples, valid_values.min()), valid_values.max())
    filled[~has_data] = np.median(valid_values, overwrite_input=True)
    return filled, has_data


def _find_missing_samples(samples: np.ndarray, nodata: float | None) -> np.ndarray:
    """Return a boolean array with the shape of `samples`."""
    is_missing = np.zeros(samples.shape, bool)
    if samples.dtype.kind == "f":
        is_missing = ~(np.abs(samples) < np.float32(_MAX_VALID_MAGNITUDE))
    if nodata is not None:
        return (
            is_missing | (samples == nodata) if abs(nodata) < _MAX_VALID_MAGNITUDE else is_missing
        )

    minimum = float(np.fmin.reduce(samples, axis=None))
    if minimum in _CONVENTIONAL_NODATA_VALUES:
        is_missing_or_minimum = is_missing | (samples == minimum)
        others = samples[~is_missing_or_minimum]
        if others.size == 0 or float(others.min()) - minimum > float(others.max()) - float(
            others.min()
        ):
            return is_missing_or_minimum
    return is_missing
