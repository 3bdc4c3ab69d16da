import json

import pytest

from icnjax.cli.main import main


def test_bench_layers_reports_each_pass_of_selected_shape(tmp_path, capsys):
    assert main(["bench", "layers", "--only=1x7", "--batch-size=1", f"--out={tmp_path}"]) == 0
    rows = json.loads((tmp_path / "layers.json").read_text())["rows"]
    assert [row["pass"] for row in rows] == ["forward", "input_gradient", "kernel_gradient"]
    assert capsys.readouterr().out.count("1x7/1 at 17px, 64 to 64") == 3


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("--only=9x9", "only must be part of a shape name"),
        ("--batch-size=0", "batch_size must be an integer in [1, 1,024], got 0"),
    ],
)
def test_bench_layers_rejects_invalid_option_before_writing(
    tmp_path, capsys, argument, expected_message
):
    assert main(["bench", "layers", argument, f"--out={tmp_path}/out"]) == 2
    assert expected_message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
