import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import icnjax
from icnjax.cli.main import main
from icnjax.errors import UsageError


def test_sample_synthesizes_one_class_per_column(trained_run_directory, tmp_path):
    result = icnjax.sample(trained_run_directory, out=tmp_path / "samples.png", per_class=3)
    logits = icnjax.load(trained_run_directory).logits(result["images"].reshape(30, 8, 8, 1))
    assert result["reached"] == 1
    assert (np.argmax(logits, -1) == np.arange(30) % 10).mean() > 0.9
    assert Image.open(tmp_path / "samples.png").size == (10 * 58, 3 * 58)


def test_sample_replaces_only_its_unedited_grid(trained_run_directory, tmp_path, monkeypatch):
    images = np.zeros((1, 10, 8, 8, 1), np.float32)
    monkeypatch.setattr("icnjax.api.sample.generate_samples", lambda *args, **kwargs: (images, 1))
    path = tmp_path / "grid.png"
    command = ["sample", f"--workdir={trained_run_directory}", f"--out={path}"]
    assert [main(command), main(command)] == [0, 0]

    with Image.open(path) as image:
        metadata = PngImagePlugin.PngInfo()
        for key, text in image.text.items():
            metadata.add_text(key, text)
        image.putpixel((5, 5), 99)
        image.save(path, pnginfo=metadata)
    for user_content in (path.read_bytes(), b"not an image"):
        path.write_bytes(user_content)
        assert main(command) == 2
        assert path.read_bytes() == user_content

    assert main([*command, "--overwrite"]) == 0
    assert Image.open(path).size == (580, 58)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"per_class": 1001}, r"per_class must be an integer in \[1, 1,000\], got 1001"),
        ({"max_steps": 0}, r"max_steps must be an integer in \[1, 1,000,000\], got 0"),
        ({"seed": 2**32}, r"seed must be an integer in \[0, 4,294,967,295\]"),
        ({"out": "samples.jpg"}, r"out must end in \.png"),
    ],
)
def test_sample_names_invalid_argument(
    trained_run_directory, tmp_path, monkeypatch, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=expected_message):
        icnjax.sample(trained_run_directory, **{"out": "samples.png", **arguments})
    assert list(tmp_path.iterdir()) == []
