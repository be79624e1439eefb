import tarfile
from pathlib import Path

import pytest

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def release(request, tmp_path, monkeypatch):
    """A copy of what a release stored, as the current folder."""
    with tarfile.open(request.param) as archive:
        archive.extractall(root := tmp_path / "release", filter="data")
    monkeypatch.chdir(root)
    return root
