import json

import pytest

from icnjax.applications.benchmarking import prepare_result_files, save_results
from icnjax.cli.main import main
from icnjax.errors import UsageError


def save_benchmark(output_directory, value, overwrite=False):
    result_files = prepare_result_files(output_directory, "layers", overwrite=overwrite)
    save_results(
        result_files, [{"x": value}], column_titles={"x": "X"}, settings={}, plot_png=b"%d" % value
    )


@pytest.mark.parametrize("benchmark", ["samplers", "layers"])
@pytest.mark.parametrize("suffix", [".md", ".json", ".png"])
def test_bench_command_keeps_user_file(tmp_path, capsys, benchmark, suffix):
    user_path = tmp_path / f"{benchmark}{suffix}"
    user_path.write_text('{"rows": []}')

    assert main(["bench", benchmark, f"--out={tmp_path}"]) == 2

    assert "--overwrite" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [user_path]
    assert user_path.read_text() == '{"rows": []}'


def test_result_files_replace_earlier_results_unless_edited(tmp_path):
    save_benchmark(tmp_path, 1)
    save_benchmark(tmp_path, 2)
    edited_text = (tmp_path / "layers.md").read_text() + "My notes."
    (tmp_path / "layers.md").write_text(edited_text)

    with pytest.raises(UsageError, match=r"layers\.md exists"):
        save_benchmark(tmp_path, 3)
    assert (tmp_path / "layers.md").read_text() == edited_text
    assert (tmp_path / "layers.png").read_bytes() == b"2"

    save_benchmark(tmp_path, 4, overwrite=True)
    assert "notes" not in (tmp_path / "layers.md").read_text()


def test_result_files_recognize_results_without_checksums(tmp_path):
    save_benchmark(tmp_path, 1)
    (tmp_path / ".layers.sha256").unlink()
    save_benchmark(tmp_path, 2)
    assert json.loads((tmp_path / "layers.json").read_text())["rows"] == [{"x": 2}]
