import pytest

from tests.vlm.tiny import tiny_vlm


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return tiny_vlm(tmp_path_factory, "deep")
