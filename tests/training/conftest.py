import pytest

import icnjax


@pytest.fixture(scope="session")
def one_round_directory(make_small_config, tmp_path_factory):
    """The first round of `trained_run_directory` as a finished run. Tests must copy it."""
    workdir = tmp_path_factory.mktemp("one_round") / "run"
    icnjax.train(make_small_config("rounds=1"), workdir, progress=False)
    # Moving it ensures that no path which the run may have recorded still exists.
    return workdir.rename(workdir.with_name("moved"))
