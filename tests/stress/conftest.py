"""The stress tests use a user's settings: full XLA optimization and the real data directory."""

import os

import pytest
from isolation import CALLER_DATA_DIRECTORY

os.environ.pop("XLA_FLAGS")


@pytest.fixture(autouse=True)
def use_caller_data_directory(monkeypatch):
    monkeypatch.setenv("ICNJAX_DATA_DIR", CALLER_DATA_DIRECTORY or "")
