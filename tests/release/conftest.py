import shutil
import tarfile
from functools import cache
from pathlib import Path

import pytest

FIRST, SECOND = RELEASES = ("31a177e", "9c9f637")


def of(*releases):
    """Run a test on these releases only."""
    return pytest.mark.parametrize("release", releases, indirect=True)


def runs(by_release):
    """Run a test on the named runs of each release. Where two releases store a run alike, one stands for both."""
    pairs = [(release, name) for release, names in by_release.items() for name in names]
    return pytest.mark.parametrize(("release", "name"), pairs, indirect=["release"])


def pytest_generate_tests(metafunc):
    chosen = any("release" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "release" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("release", RELEASES, indirect=True)


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    @cache
    def folder(commit):
        with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz")) as archive:
            archive.extractall(root := tmp_path_factory.mktemp(commit), filter="data")
        return root

    return folder


@pytest.fixture
def release(request, unpacked, tmp_path, monkeypatch):
    """A copy of what a release stored, as the current folder."""
    root = shutil.copytree(unpacked(request.param), tmp_path / "release")
    monkeypatch.chdir(root)
    return root
