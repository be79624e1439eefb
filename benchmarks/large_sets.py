"""The default `measure_leakage` on ResNet-18's `layer1` behind noise, for 100 pictures and for 1,000."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Row, coco_root, process


def _run(count: int) -> tuple[float, float]:
    from PIL import Image

    photos = sorted((coco_root() / "val2017").glob("*.jpg"))
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):  # each one different, or it would be left out as a repeat
            turns, photo = divmod(number, len(photos))
            Image.open(photos[photo]).rotate(21 * turns).save(Path(folder, f"{number}.jpg"))
        return process("-m", __name__, folder)


def measure() -> Iterator[Row]:
    (few_time, few_memory), (time, memory) = _run(100), _run(1000)
    work, detail = "measure_leakage on ten times the pictures", f"{memory:.2f} GB, {few_memory:.2f} GB"
    yield Row(f"{work}, times the time", time / few_time, 11, False, f"{time:.0f} s, {few_time:.0f} s")
    yield Row(f"{work}, times the memory", memory / few_memory, 1.5, False, detail)
    yield Row("Its memory for 1,000 pictures, in GB", memory, 3, False, "the peak of the whole process")


if __name__ == "__main__":
    import bodhi_exp
    from benchmarks.leakage import noise, resnet

    print(bodhi_exp.measure_leakage(resnet("resnet18"), sys.argv[1], noise(0.5), layer="layer1"))
