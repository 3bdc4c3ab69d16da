import errno
import fcntl
from argparse import Namespace
from types import SimpleNamespace

import jax
import platformdirs
import pytest

from icnjax.cli.runtime import configure_jax

DIRECTORY_OPTION = "jax_compilation_cache_dir"
SIZE_OPTION = "jax_compilation_cache_max_size"


@pytest.fixture
def get_config_updates(tmp_path, monkeypatch):
    """Returns the JAX options that `configure_jax` sets, given a configured cache directory."""
    monkeypatch.delenv("JAX_COMPILATION_CACHE_MAX_SIZE")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path)

    def get(cache_directory):
        updates = {}
        config = SimpleNamespace(
            jax_compilation_cache_dir=cache_directory,
            jax_enable_compilation_cache=True,
            update=updates.__setitem__,
        )
        with monkeypatch.context() as patch:
            patch.setattr(jax, "config", config)
            configure_jax(Namespace())
        return updates

    return get


def test_configure_jax_limits_the_default_and_a_custom_cache(get_config_updates, tmp_path):
    for configured, expected in ((None, tmp_path / "compiled"), (str(tmp_path), tmp_path)):
        updates = get_config_updates(configured)
        assert (updates[DIRECTORY_OPTION], updates[SIZE_OPTION]) == (str(expected), 2**30)


def test_configure_jax_keeps_the_size_limit_of_the_environment(get_config_updates, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", "1000")
    assert SIZE_OPTION not in get_config_updates(None)


def test_configure_jax_does_not_enable_eviction_without_locks(
    get_config_updates, tmp_path, monkeypatch
):
    def fail_to_lock(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.chdir(tmp_path)
    assert SIZE_OPTION not in get_config_updates("gs://bucket/cache")
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    assert not {DIRECTORY_OPTION, SIZE_OPTION} & set(get_config_updates(None))
