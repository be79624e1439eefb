import pytest
import torch

from benchmarks.gpu import models
from benchmarks.gpu.sizes import Sizes
from bodhi_exp.backbones.extractor import identity_of
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.memory import out_of_memory_advice
from bodhi_exp.data.vqa.sample import VqaSample
from bodhi_exp.pruning.training.teacher import importance
from bodhi_exp.vlm.answers import Answerer, prompt_key
from bodhi_exp.vlm.llava import Llava
from bodhi_exp.vlm.memory import memory_gb
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix
from tests.vlm.tiny import noise_image, tiny_vlm


def test_llavas_estimate_holds_its_batchs_keys_and_values_and_needs_no_weights(tmp_path):
    for part in models._PARTS["LLaVA"](Sizes())[1:]:
        part.save_pretrained(tmp_path)
    vlm, questions = Llava(name=str(tmp_path)), VqaSample(limit=1).questions()
    # 7.06 billion weights; and for each position, 32 layers' keys and values of width 4,096.
    least = (7.06e9 + 32 * (576 + 50) * 32 * 2 * 4096) * 2 / 1e9
    assert least + 5 < (usual := memory_gb(vlm, questions=questions)) < least + 10
    assert 16 < memory_gb(Llava(name=vlm.name, batch_size=1), questions=questions) < 20
    assert memory_gb(vlm, questions=questions, teacher="gradient") > usual + 20


def test_the_batch_size_changes_no_result_and_no_key(tmp_path_factory, monkeypatch):
    one, many = (tiny_vlm(tmp_path_factory, batch_size=size) for size in (1, 8))
    prompts = [Prompt(VisualPrefix.of_cells(one.encode(noise_image(n))), "Why?" * n) for n in range(1, 6)]
    assert identity_of(one) == identity_of(many)
    assert prompt_key(one, prompts[0], "generate") == prompt_key(many, prompts[0], "generate")
    sizes, generate = [], one.generate
    monkeypatch.setattr(one, "generate", lambda some: sizes.append(len(some)) or generate(some))
    answers = [[answer.text for answer in Answerer(vlm, Cache())(prompts)] for vlm in (one, many)]
    assert answers[0] == answers[1] and sizes == [4, 1]
    torch.testing.assert_close(
        *(importance(v, Cache(), prompts, answers[0], "attention") for v in (one, many))
    )


def test_running_out_of_memory_gets_advice_and_other_errors_do_not():
    with pytest.raises(RuntimeError) as on_the_cpu:
        torch.empty(2**60, dtype=torch.uint8)
    for error in on_the_cpu.value, MemoryError(), torch.OutOfMemoryError("CUDA out of memory. Tried 2 GiB"):
        assert "vlm.batch_size" in out_of_memory_advice(error)
    assert out_of_memory_advice(RuntimeError("shapes differ")) is None
