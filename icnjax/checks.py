"""Range checks of settings, shared by the factories and by config validation."""

import math
import numbers

from icnjax.errors import UsageError


def check_integer(name: str, value: object, minimum: int, maximum: int = 2**31 - 1) -> None:
    """Check that a setting is an integer in `[minimum, maximum]`.

    Args:
        name: The name of the setting, for the error message.
        value: The value to check. A bool is not accepted.
        minimum: The smallest accepted value.
        maximum: The largest accepted value.

    Raises:
        UsageError: If `value` is not an integer in that range.
    """
    if (
        isinstance(value, numbers.Integral)
        and not isinstance(value, bool)
        and minimum <= int(value) <= maximum
    ):
        return
    raise UsageError(f"{name} must be an integer in [{minimum:,}, {maximum:,}], got {value!r}.")


def check_number(
    name: str,
    value: object,
    minimum: float,
    maximum: float = math.inf,
    *,
    exclude_minimum: bool = False,
    exclude_maximum: bool = False,
) -> None:
    """Check that a setting is a finite number between `minimum` and `maximum`.

    Args:
        name: The name of the setting, for the error message.
        value: The value to check. A JAX array is accepted unchecked, because it may be traced.
        minimum: The lower bound.
        maximum: The upper bound.
        exclude_minimum: Whether `minimum` itself is rejected.
        exclude_maximum: Whether `maximum` itself is rejected.

    Raises:
        UsageError: If `value` is not a finite number in that range.
    """
    if hasattr(value, "aval"):
        return
    if isinstance(value, numbers.Real):
        number = float(value)
        is_above_minimum = number > minimum if exclude_minimum else number >= minimum
        is_below_maximum = number < maximum if exclude_maximum else number <= maximum
        if math.isfinite(number) and is_above_minimum and is_below_maximum:
            return
    opening = "(" if exclude_minimum else "["
    closing = ")" if exclude_maximum or math.isinf(maximum) else "]"
    raise UsageError(
        f"{name} must be a number in {opening}{minimum:g}, {maximum:g}{closing}, got {value!r}."
    )
