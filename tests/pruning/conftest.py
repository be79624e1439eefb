import pytest

from tests.pruning.small_run import trained
from tests.vlm.tiny import deep_vlm, tiny_vlm  # noqa: F401


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return tiny_vlm(tmp_path_factory)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return trained(tmp_path_factory)[0]
