"""What `train` does with a directory that already holds a run."""

import json
import shutil

import pytest

import icnjax
from icnjax import methods
from icnjax.configs.validation import validate_config
from icnjax.errors import UsageError
from icnjax.pipeline.manifest import diff_run_config
from icnjax.storage.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("skip_report")

CONFIG_SOURCE = """
import icnjax

def build_scaled():
    def adjust_loss(key, state, context, loss, logits, batch):
        return 1.5 * loss, state
    return icnjax.methods.Method("scaled", adjust_loss=adjust_loss)

def build_unused():
    return 1

def get_config():
    config = icnjax.configs.get("photos_scratch")
    icnjax.configs.plug_in(config, "method", "scaled", build_scaled)
    icnjax.configs.plug_in(config, "method", "unused", build_unused)
    config.update(method="scaled", rounds=1, precision="float32")
    config.data.update(source="digits", image_size=None, folds=0, train_size=100)
    config.model.name = "mlp"
    config.optimizer.name = "sgd"
    return config
"""


@pytest.fixture
def workdir(trained_run_directory, tmp_path):
    return shutil.copytree(trained_run_directory, tmp_path / "run")


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def test_train_keeps_automatic_values_and_rejects_changed_plugin(tmp_path, capsys):
    def load_config(file_name, source):
        (tmp_path / file_name).write_text(source)
        return icnjax.configs.get(tmp_path / file_name)

    directory = RunDirectory(tmp_path / "run")
    config = load_config("first.py", CONFIG_SOURCE)
    summary = icnjax.train(config, directory.path)
    output = capsys.readouterr().err
    assert output.startswith("10 classes  train  test\n0              10")
    assert "Horizontal flips are off" in output
    assert config.views.flip is None
    stored_settings = directory.read_json("config.json")
    assert stored_settings["views"]["flip"] is False
    assert stored_settings["optimizer"]["cosine_rounds"] == 1

    config = load_config(
        "moved.py", "# A comment.\n" + CONFIG_SOURCE.replace("return 1\n", "pass\n")
    )
    assert icnjax.train(config, directory.path) == summary
    config.rounds = 4
    assert diff_run_config(directory, config) == {"rounds": (1, 4)}

    config = load_config("first.py", CONFIG_SOURCE.replace("1.5", "2.5"))
    assert list(diff_run_config(directory, config)) == ["plugins.methods.scaled"]
    with pytest.raises(UsageError, match=r"the code of plugins\.methods\.scaled has changed"):
        icnjax.train(config, directory.path)


def test_train_rejects_changed_closure_of_custom_method(make_small_config, tmp_path):
    def train(weight):
        def adjust_loss(key, state, context, loss, logits, batch):
            return weight * loss, state

        method = methods.Method("scaled", adjust_loss=adjust_loss)
        return icnjax.train(make_small_config("rounds=1"), tmp_path, method=method)

    assert train(0.5) == train(0.5)
    with pytest.raises(UsageError, match=r"adjust_loss\.weight was 0\.5 and is now 0\.25"):
        train(0.25)


@pytest.mark.parametrize("kept_byte_count", [None, 1000])
def test_train_rebuilds_lost_classifier(
    make_small_config, workdir, trained_run_directory, assert_same_classifier, kept_byte_count
):
    path = workdir / "classifier.npz"
    if kept_byte_count is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:kept_byte_count])
    metrics = (workdir / "metrics.jsonl").read_text()
    with pytest.raises(UsageError, match="rebuilds the file from the checkpoints"):
        icnjax.load(workdir)
    icnjax.train(make_small_config(), workdir)
    assert_same_classifier(workdir, trained_run_directory)
    assert RunDirectory(workdir).read_history() == list(map(json.loads, metrics.splitlines()))


def test_train_restores_missing_config_and_rejects_another(make_small_config, workdir):
    path = workdir / "config.json"
    content = path.read_text()
    path.unlink()
    with pytest.raises(UsageError, match=r"learning_rate was 0\.05 and is now 0\.5"):
        icnjax.train(make_small_config("optimizer.learning_rate=0.5"), workdir)
    assert not path.exists()
    icnjax.train(make_small_config(), workdir)
    assert path.read_text() == content

    path.unlink()
    edit_json(workdir / "run.json", lambda manifest: manifest.pop("initial_config"))
    with pytest.raises(UsageError, match=r"trained weights but no config\.json"):
        icnjax.train(make_small_config(), workdir)


def test_train_checks_unused_names_only_in_new_run(make_small_config, workdir, tmp_path):
    config = make_small_config("scnn.schedule=other", "operations.erase.fill=other")
    validate_config(config)  # as the command line does
    with pytest.raises(UsageError, match="other"):
        icnjax.train(config, tmp_path / "new")

    def store_invalid_names(settings):
        settings["scnn"]["schedule"] = settings["operations"]["erase"]["fill"] = "other"

    edit_json(workdir / "config.json", store_invalid_names)
    assert icnjax.train(config, workdir) == RunDirectory(workdir).read_json("summary.json")
