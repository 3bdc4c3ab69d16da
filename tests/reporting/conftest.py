import pytest


@pytest.fixture(autouse=True)
def skip_training_curves():
    """Overrides the fixture of the same name, so that these tests see complete reports."""
