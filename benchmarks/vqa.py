"""A second start on a VQA set of VQAv2's size, beside parsing its files."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from benchmarks.common import ROOT, Row
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.vqa.coco_vqa import Vqav2

SIZES = {"train2014": (443_757, 82_783), "val2014": (214_354, 40_504)}  # questions, and images
LIMIT = 5
_DRAWN = 100  # of each part's images: far more than so low a limit reaches
_WORDS = [f"word{number}" for number in range(3000)]


def generate(root: Path, share: float = 1.0) -> None:
    """Write files with the official ones' fields, and with this share of their questions."""
    rng = random.Random(0)
    for subset, (questions, images) in SIZES.items():
        asked, annotations = [], []
        for number in range(round(share * questions)):
            ids = {"image_id": number * images // questions, "question_id": number}
            answers = [
                {"answer": word, "answer_confidence": "yes", "answer_id": n}
                for n, word in enumerate(rng.choices(_WORDS, k=10), start=1)
            ]
            kinds = {"question_type": "what is", "answer_type": "other"}
            asked.append({**ids, "question": f"What is {' '.join(rng.choices(_WORDS, k=3))}?"})
            annotations.append(
                {**ids, **kinds, "multiple_choice_answer": answers[0]["answer"], "answers": answers}
            )
        (root / subset).mkdir(parents=True)
        (root / f"v2_OpenEnded_mscoco_{subset}_questions.json").write_text(json.dumps({"questions": asked}))
        (root / f"v2_mscoco_{subset}_annotations.json").write_text(json.dumps({"annotations": annotations}))
        for number in range(_DRAWN):
            picture = Image.frombytes("RGB", (40, 30), rng.randbytes(3600)).resize((640, 480))
            picture.save(root / subset / f"COCO_{subset}_{number:012}.jpg")


def start(root: Path) -> None:
    """Do all that a run does with its data set before its task's own work."""
    source = Vqav2(root=str(root), limit=LIMIT)
    source.keep_in(Cache(root / "cache"))
    source.fingerprint(), source.counts("test")
    assert len({question.content for question in source.questions("test")}) == LIMIT


def parse(root: Path) -> None:
    """Only parse the JSON files, with none of the reader's work."""
    for file in root.glob("*.json"):
        json.loads(file.read_bytes())


def _in_a_new_process(work: Callable[[Path], None], root: Path, clock: Callable[[], float]) -> float:
    """Return the seconds of the work alone. A new process remembers no file's digest."""
    lines = [
        "import gc, pathlib, sys, time, benchmarks.vqa",
        "gc.set_threshold(100_000)",  # as the command does
        f"began = time.{clock.__name__}()",
        f"benchmarks.vqa.{work.__name__}(pathlib.Path(sys.argv[1]))",
        f"print(time.{clock.__name__}() - began)",
    ]
    command = [sys.executable, "-c", "\n".join(lines), str(root)]
    return float(subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout)


def measure(share: float = 1.0, clock: Callable[[], float] = time.perf_counter) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        generate(root := Path(folder), share)
        first, *later = (_in_a_new_process(work, root, clock) for work in (start, *[start, parse] * 2))
    second, parsing = min(later[::2]), min(later[1::2])
    detail = f"{second:.2f} s, {parsing:.2f} s; the first start {first:.0f} s"
    yield Row(
        f"A second start on VQAv2 with limit={LIMIT}, times parsing its files",
        second / parsing,
        0.1,
        False,
        detail,
    )
