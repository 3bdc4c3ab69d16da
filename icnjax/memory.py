"""Memory limits: checks before allocation, and batch sizes that bound activation memory."""

import math
from pathlib import Path, PurePosixPath

import jax
import psutil

from icnjax.errors import TooLargeError

_BYTES_PER_GIB = 2**30
_MAX_DEVICE_BATCH_SIZE = 128
_PIXELS_PER_DEVICE_BATCH = 2**18
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_host_memory_bytes() -> int:
    """Query how much of the host's memory this process may use.

    Returns:
        The size of the physical memory in bytes, including the memory in use, or the limit of the
        process's container or batch job if that is lower.
    """
    return min([psutil.virtual_memory().total, *_read_cgroup_memory_limits()])


def _read_cgroup_memory_limits() -> list[int]:
    """Read the limits in bytes of this process's cgroup and its ancestors, in cgroup v1 and v2."""
    limits = []
    for line in _read_text_if_readable(_CGROUP_MEMBERSHIP_PATH).splitlines():
        _, controllers, cgroup_name = line.split(":", maxsplit=2)
        if controllers == "":
            mount_point, file_name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            mount_point, file_name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        # A container may have its own cgroup mounted as the root, so that only the root exists.
        cgroup = PurePosixPath(cgroup_name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            limit = _read_text_if_readable(mount_point / ancestor / file_name).strip()
            if limit.isdecimal():  # cgroup v2 writes "max" for no limit.
                limits.append(int(limit))
    return limits


def _read_text_if_readable(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def count_tree_bytes(tree: object) -> int:
    """Add up the sizes of the leaves of a pytree.

    Args:
        tree: A pytree of arrays or `jax.ShapeDtypeStruct` objects.

    Returns:
        The total size in bytes.
    """
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_memory_usage(bytes_per_device: int, description: str, advice: str) -> None:
    """Check that an allocation on every local device would fit in memory.

    Args:
        bytes_per_device: The size of the allocation on each device.
        description: What needs the memory, as the subject of the error message.
        advice: A sentence that names the settings to lower.

    Raises:
        TooLargeError: If the size exceeds an accelerator's memory limit or, for CPU devices, if
            the total over all of them exceeds `get_host_memory_bytes()`.
    """
    limit_bytes: float
    if jax.default_backend() == "cpu":
        required_bytes = bytes_per_device * jax.local_device_count()
        limit_bytes = get_host_memory_bytes()
        location = "this machine or container"
    else:
        required_bytes = bytes_per_device
        memory_stats = jax.local_devices()[0].memory_stats() or {}
        limit_bytes = memory_stats.get("bytes_limit") or math.inf
        location = "a device"
    if required_bytes > limit_bytes:
        raise TooLargeError(
            f"{description} would take {required_bytes / _BYTES_PER_GIB:,.1f} GiB of memory, and "
            f"{location} has {limit_bytes / _BYTES_PER_GIB:,.1f} GiB. {advice}"
        )


def get_device_batch_size(image_shape: tuple[int, ...]) -> int:
    """Choose a per-device batch size whose activations need little memory.

    Args:
        image_shape: The shape (H, W, C) of one image, or (D,) for a feature vector.

    Returns:
        The number of images with about 2**18 pixels in total, limited to [1, 128].
    """
    batch_size = _PIXELS_PER_DEVICE_BATCH // math.prod(image_shape[:2])
    return min(max(batch_size, 1), _MAX_DEVICE_BATCH_SIZE)
