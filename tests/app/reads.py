"""Makes a command report every setting that it never reads, and not only those that it was given."""

from bodhi_exp.app.config.overrides import leaves
from bodhi_exp.app.config.reads import Reads
from bodhi_exp.core.cache import Cache

# For a damaged file, a text file, or a GPU.
_ONLY_WHEN_NEEDED = (".skip_unreadable", ".encoding", ".max_file_gb", ".batch_size")


def watch_every_setting(monkeypatch):
    """Return a list that gets each setting that a run claims to use and never reads. The cache must be new."""
    found, unread = [], Reads.unread

    def of_all(reads, job, names):
        reads._earlier_hits = Cache.disk_hits
        every = [name for name, value in leaves(job.config) if value is not None]
        found.extend(name for name in unread(reads, job, every) if not name.endswith(_ONLY_WHEN_NEEDED))
        return unread(reads, job, names)

    monkeypatch.setattr(Reads, "unread", of_all)
    return found
