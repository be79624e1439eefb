"""MLflow stores absolute paths. This points them at where the files are, which its own interface cannot."""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

_PATH_TAGS = ("folder", "checkpoint", "adapter")


def relocate(workdir: Path) -> None:
    """Update the store in a work directory that was moved or copied."""
    new = (workdir / "artifacts").as_uri()
    with closing(sqlite3.connect(workdir / "mlflow.db", timeout=60)) as database, database:
        # Ours are the experiments whose files lie directly in some work directory.
        found = database.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall()
        for old in [
            uri for (uri,) in found if uri != new and uri.startswith("file:") and uri.endswith("/artifacts")
        ]:
            before = str(Path(url2pathname(urlparse(old).path)).parent)
            for table, column, start, now, where in [
                ("experiments", "artifact_location", old, new, "1"),
                ("runs", "artifact_uri", old, new, "1"),
                ("tags", "value", f"{before}/", f"{workdir}/", f"key IN {_PATH_TAGS}"),
            ]:
                database.execute(
                    f"UPDATE {table} SET {column} = :now || substr({column}, length(:start) + 1) "
                    f"WHERE substr({column}, 1, length(:start)) = :start AND {where}",
                    {"start": start, "now": now},
                )


def redirect(uri: str, run: str, artifacts: str) -> None:
    """Have a new run in the database at `uri` keep its files below `artifacts`, and not in its experiment's place."""
    from sqlalchemy import NullPool, create_engine, text

    with create_engine(uri, poolclass=NullPool).begin() as database:
        database.execute(
            text("UPDATE runs SET artifact_uri = :place WHERE run_uuid = :run"),
            {"place": f"{artifacts}/{run}/artifacts", "run": run},
        )
