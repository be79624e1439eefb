import pytest

from tests.vlm.tiny import noise_image


@pytest.fixture
def save_image(tmp_path):
    """Save picture number `seed` under a relative name, and return its path."""

    def save(name, seed):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        noise_image(seed, (12, 8)).save(path)
        return path

    return save
