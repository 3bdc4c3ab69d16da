"""Recognizing missing values, and different spellings of one class."""

import collections
import decimal
import re
from collections.abc import Collection

from icnjax.data.images.discovery import ImageEntry, convert_fullwidth_to_ascii
from icnjax.errors import UsageError, format_list

# Letter case matters, because "Na", "na" and "none" are plausible class names.
_MISSING_VALUES = {
    *("", "NA", "N/A", "n/a", "N.A.", "<NA>", "NaN", "nan", "NAN", "NULL", "null", "\\N"),
    *("#N/A", "#NA", "#NV", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"),
}
_MISSING_SYMBOLS = {"?", "-", "--", "."}
_INTEGER = re.compile(r"(?:\+|(-))?(\d+)(?:\.0+|,00?)?")
_SCIENTIFIC_NOTATION = re.compile(r"-?[0-9](?:\.[0-9]+)?[eE]\+0[0-9]")
_MIN_CASE_INSENSITIVE_LENGTH = 3


def normalize_integer(value: str) -> str:
    """Remove the plus sign and the zero fraction that some programs add to an integer.

    Args:
        value: A label or a group name.

    Returns:
        "1" for "1.0", "+1" or "1.0e+00". Text is returned with ASCII for fullwidth characters.
    """
    value = convert_fullwidth_to_ascii(value)
    if _SCIENTIFIC_NOTATION.fullmatch(value):
        value = f"{decimal.Decimal(value):f}"
    match = _INTEGER.fullmatch(value)
    return "".join(match.groups(default="")) if match else value


def find_missing_values(values: Collection[str]) -> set[str]:
    """Select the values of a column that stand for "no value".

    Args:
        values: The distinct values of the column.

    Returns:
        Blanks, markers such as NA and #N/A, and two kinds that depend on the other values. -1 is
        missing except in a -1/+1 coding and beside other negative integers. A symbol such as ? is
        missing except beside other single characters that are not digits.
    """
    missing_values = _MISSING_VALUES.intersection(values)
    symbols = _MISSING_SYMBOLS.intersection(values)
    others = {normalize_integer(value) for value in set(values) - missing_values - symbols}
    if not any(len(value) == 1 and not value.isdigit() for value in others):
        missing_values |= symbols
    others.discard("-1")
    has_negative_class = any(re.fullmatch(r"-\d+", value) for value in others)
    if not others <= {"1"} and not has_negative_class:
        missing_values |= {value for value in values if normalize_integer(value) == "-1"}
    return missing_values


def merge_label_spellings(entries: list[ImageEntry]) -> list[ImageEntry]:
    """Give one name to labels that differ only in letter case, or as 1 and 1.0 do.

    Args:
        entries: The labeled images. Single letters such as "a" and "A" remain distinct classes.

    Returns:
        The entries with the shortest spelling of each label, and among those the most frequent
        one in the training split.

    Raises:
        UsageError: If two-letter training labels differ only in case. They may be one class (OK
            and ok) or two (AA and Aa).
    """
    train_counts = collections.Counter(entry.label for entry in entries if entry.split == "train")
    spellings_by_key = collections.defaultdict(list)
    for label in sorted({entry.label for entry in entries}):
        key = normalize_integer(label)
        spellings_by_key[key.lower() if len(key) > 1 else key].append(label)

    ambiguous_spellings = []
    name_by_label: dict[str, str] = {}
    for key, spellings in spellings_by_key.items():
        train_spellings = [label for label in spellings if label in train_counts]
        is_short_text = len(key) < _MIN_CASE_INSENSITIVE_LENGTH and key != key.upper()
        if is_short_text and len(train_spellings) > 1:
            ambiguous_spellings.append(" and ".join(train_spellings))
        name = min(spellings, key=lambda label: (len(label), -train_counts[label], label))
        name_by_label |= dict.fromkeys(spellings, name)
    if ambiguous_spellings:
        raise UsageError(
            f"Labels differ only in case: {format_list(ambiguous_spellings)}. Use one spelling if "
            "they are one class, and otherwise give them different names."
        )
    return [entry._replace(label=name_by_label[entry.label]) for entry in entries]


def match_held_out_labels(entries: list[ImageEntry]) -> list[ImageEntry]:
    """Replace each held-out label that differs from a training label only in case.

    Args:
        entries: The labeled images.

    Returns:
        The entries, with the spelling of the training split.
    """
    train_labels = {entry.label for entry in entries if entry.split == "train"}
    label_by_casefold = {label.casefold(): label for label in sorted(train_labels)}
    return [
        entry
        if entry.label in train_labels
        else entry._replace(label=label_by_casefold.get(entry.label.casefold(), entry.label))
        for entry in entries
    ]
