"""Reading the image tags of an export in the format "CVAT for images"."""

from pathlib import Path
from xml.etree import ElementTree

from icnjax.data.images.directory_names import parse_split_name
from icnjax.data.images.discovery import normalize_name
from icnjax.data.images.label_rows import LabelRow
from icnjax.data.images.path_resolution import FileReference, resolve_references
from icnjax.errors import format_list, wrap_read_errors

CVAT_FILE_NAME = "annotations.xml"


def read_cvat_rows(path: Path, default_split: str = "train") -> list[LabelRow]:
    """Read the tag of each image, and its subset as the split.

    Args:
        path: The file `annotations.xml`. The images are under its directory.
        default_split: The split of the images whose subset does not name one.

    Returns:
        One row for each image. An image without a tag has the label "unlabeled".

    Raises:
        UsageError: If the file cannot be parsed, or no image has a tag.
    """
    with wrap_read_errors(path):
        images = ElementTree.parse(path).findall("image")
        if all(image.find("tag") is None for image in images):
            shapes = sorted({shape.tag for image in images for shape in image})
            raise ValueError(
                f"no image has a tag. The annotations are: {format_list(shapes) or 'none'}. "
                'Give each image one tag in CVAT, and export as "CVAT for images"'
            )
        references = []
        for image in images:
            split_name = parse_split_name(image.get("subset", ""))
            split = split_name.split if split_name else default_split
            references.append(FileReference(image.get("name", ""), split))
        matches = resolve_references(references, path.parent)

    rows: list[LabelRow] = []
    for image, reference, paths in zip(images, references, matches, strict=True):
        labels = sorted({normalize_name(tag.get("label", "")) for tag in image.findall("tag")})
        position = f"image {image.get('id', len(rows))}"
        rows.append(
            LabelRow(position, reference.text, paths, labels or ["unlabeled"], reference.split)
        )
    return rows
