import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def release(request, tmp_path, monkeypatch):
    """A copy of what a release stored, as the current folder."""
    with tarfile.open(request.param) as archive:
        archive.extractall(root := tmp_path / "release", filter="data")
    origin = json.loads((root / "origin.json").read_text())["root"]
    with (
        closing(sqlite3.connect(root / "outputs/mlflow.db")) as database,
        database,
    ):  # as if it had been made here
        for table, column in [
            ("runs", "artifact_uri"),
            ("experiments", "artifact_location"),
            ("tags", "value"),
        ]:
            database.execute(
                f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [f"{origin}/", f"{root}/"]
            )
    monkeypatch.chdir(root)
    return root
