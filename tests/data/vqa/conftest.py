import pytest

from tests.data.vqa.test_benchmarks import TEN, write
from tests.vlm.tiny import noise_image


@pytest.fixture
def save_image(tmp_path):
    """Save picture number `seed` under a relative name, and return its path."""

    def save(name, seed):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        noise_image(seed, (12, 8)).save(path)
        return path

    return save


@pytest.fixture
def coco_vqa(tmp_path, save_image):
    """Write one official part, with a question on each of these pictures."""

    def part(subset, seeds, answers=TEN, prefix="v2_"):
        ids = [{"image_id": seed, "question_id": seed} for seed in seeds]
        for seed in seeds:
            save_image(f"{subset}/COCO_{subset}_{seed:012}.jpg", seed)
        asked = [{**one, "question": f"{subset}?"} for one in ids]
        write(tmp_path / f"{prefix}OpenEnded_mscoco_{subset}_questions.json", {"questions": asked})
        answered = [{**one, "answers": answers} for one in ids]
        write(tmp_path / f"{prefix}mscoco_{subset}_annotations.json", {"annotations": answered})
        return str(tmp_path)

    return part
