"""Choosing the text encoding of a label file, so that no class name is silently garbled."""

import re
from collections.abc import Callable
from pathlib import Path

import charset_normalizer

from icnjax.data.images.discovery import normalize_name
from icnjax.data.images.label_rows import LabelRow
from icnjax.errors import format_list

_VERSION_1_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ENCODINGS = [*_VERSION_1_ENCODINGS, "cp1250", "cp1251", "cp932", "gb18030", "cp949", "cp950"]
_WESTERN_LETTERS = "À-ÖØ-öø-ÿŒœŠšŽž"
_WESTERN_WORD = re.compile(f"[A-Za-z{_WESTERN_LETTERS}]+")
_NON_ASCII_RUN = re.compile(r"[^\x00-\x7f]+")
# The micro sign, the en and em dashes, the apostrophe and the multiplication sign.
_SYMBOLS_BEFORE_LETTERS = "\xb5\u2013\u2014\u2019\xd7"


def parse_label_file(
    path: Path, parse_text: Callable[[str], list[LabelRow]], reader_version: int
) -> list[LabelRow]:
    """Decode and parse a label file.

    A few labels are too little text for statistical detection of a legacy encoding. Such a file is
    therefore parsed in every encoding that can decode it, and the results are compared.

    Args:
        path: The file.
        parse_text: Parses the decoded file and finds its images. It may raise `ValueError`.
        reader_version: Version 1 takes every legacy encoding for Windows-1252.

    Returns:
        The rows, in the encoding whose paths exist, or else in Windows-1252 if the labels are then
        plausible Western European text.

    Raises:
        ValueError: If the file is not text, cannot be parsed, or has an ambiguous encoding.
    """
    encodings = _VERSION_1_ENCODINGS if reader_version == 1 else _ENCODINGS
    matches = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1)
    best_match = matches.best()
    if best_match is None:
        raise ValueError("it is not text in a known encoding. Save the file as CSV UTF-8")
    if reader_version == 1:
        return parse_text(str(best_match))
    for match in matches:
        if "utf_8" in match.could_be_from_charset or match.bom:
            return parse_text(str(match))

    rows_by_encoding: dict[str, list[LabelRow]] = {}
    errors = []
    for match in matches:
        try:
            rows_by_encoding |= dict.fromkeys(match.could_be_from_charset, parse_text(str(match)))
        except ValueError as error:
            errors.append(error)
    if not rows_by_encoding:
        raise errors[0]
    return _select_reading(rows_by_encoding)


def _select_reading(rows_by_encoding: dict[str, list[LabelRow]]) -> list[LabelRow]:
    """Choose among the readings of a file in a legacy encoding."""
    path_counts = {
        encoding: _count_decoded_paths(rows) for encoding, rows in rows_by_encoding.items()
    }
    max_path_count = max(path_counts.values())
    labels_by_encoding = {
        encoding: sorted({label for row in rows for label in row.labels})
        for encoding, rows in rows_by_encoding.items()
        if path_counts[encoding] == max_path_count
    }
    if "cp1252" in labels_by_encoding and all(map(_is_western_text, labels_by_encoding["cp1252"])):
        return rows_by_encoding["cp1252"]
    encoding, labels = next(iter(labels_by_encoding.items()))
    is_unanimous = all(other == labels for other in labels_by_encoding.values())
    if is_unanimous and (max_path_count > 0 or "".join(labels).isascii()):
        return rows_by_encoding[encoding]
    readings = [
        f"{max(labels, key=lambda label: not label.isascii(), default='')} ({encoding})"
        for encoding, labels in labels_by_encoding.items()
    ]
    raise ValueError(
        "it is not in UTF-8, and its encoding cannot be determined. Its labels could include "
        f"{format_list(readings)}. Save the file as CSV UTF-8"
    )


def _count_decoded_paths(rows: list[LabelRow]) -> int:
    """Count the rows with non-ASCII text in their file name that also occurs in the file's path."""
    count = 0
    for row in rows:
        if row.paths and not row.file_name.isascii():
            last_run = _NON_ASCII_RUN.findall(normalize_name(row.file_name).casefold())[-1:]
            path_text = normalize_name(str(row.paths[0])).casefold()
            count += all(run in path_text for run in last_run)
    return count


def _is_western_text(label: str) -> bool:
    """Check that accented letters occur in words with ASCII letters, and that symbols are isolated.

    Other scripts that are decoded as Windows-1252 give runs of non-ASCII characters instead.
    """
    for word in _WESTERN_WORD.findall(label):
        ascii_count = sum(map(str.isascii, word))
        for run in _NON_ASCII_RUN.findall(word):
            min_ascii_count = 1 if len(run) == 1 or run.islower() else 2
            is_preposition = word == "à" and word != label
            if len(run) > 2 or (ascii_count < min_ascii_count and not is_preposition):
                return False
    for match in _NON_ASCII_RUN.finditer(label):
        symbols = _WESTERN_WORD.sub("", match.group())
        if symbols and symbols not in _SYMBOLS_BEFORE_LETTERS:
            is_before_letter = label[match.end() : match.end() + 1].isalpha()
            if len(match.group()) > 1 or is_before_letter:
                return False
    return True
