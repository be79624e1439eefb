import pytest

from bodhi_exp.core.progress import warn_once


@pytest.fixture
def warned(capsys):
    """Return a function that gives the warnings since it was last called."""
    warn_once.cache_clear()
    return lambda: capsys.readouterr().err
