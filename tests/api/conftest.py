import pytest

from icnjax.pipeline import lifecycle


@pytest.fixture
def skip_report(monkeypatch):
    """Stops `train` from rendering report.html, in tests of behavior that does not affect it."""
    monkeypatch.setattr(lifecycle, "report", lambda workdir: None)
