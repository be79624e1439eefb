"""The program of a party's process. Its parent hands it its part over a private pipe, and holds that open."""

import gc
import os
import pickle
import sys
import threading
import traceback
from pathlib import Path

from bodhi_exp.core.errors import InputError

MISTAKE, CRASH, LOST_PEER = 2, 3, 4


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent has gone, however it went
    os._exit(LOST_PEER)


def main(note: Path) -> int:
    """Run the party that arrives on standard input; write any error to `note`, and return the exit status."""
    orders = sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(8)))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.set_threshold(100_000)  # collecting while the large libraries load costs seconds
    from bodhi_exp.training.channel import PeerLostError

    try:
        pickle.loads(orders)()
    except (InputError, PeerLostError) as error:
        note.write_text(str(error), encoding="utf-8")
        return MISTAKE if isinstance(error, InputError) else LOST_PEER
    except Exception:
        note.write_text(traceback.format_exc(), encoding="utf-8")
        return CRASH
    return 0


if __name__ == "__main__":
    os._exit(main(Path(sys.argv[2])))  # an orderly exit can hang on a broken process group
