"""The teacher, the oracle and the student."""

import math

import pytest
import torch

from bodhi_exp.core.cache import Cache
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.network import ThresholdPredictor, Widths
from bodhi_exp.pruning.training.distillation import Examples, StudentSchedule, distil
from bodhi_exp.pruning.training.oracle import AnsweredQuestion, oracle_ratios
from bodhi_exp.pruning.training.teacher import importance, teacher_targets
from bodhi_exp.vlm.answers import Answer
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix
from tests.pruning.small_run import picture


def test_the_papers_sizes_give_its_parameter_count():
    assert sum(p.numel() for p in ThresholdPredictor(Widths(1024, 768, 384)).parameters()) == 1_707_395


def test_utility_is_the_scaled_dot_product():
    network = ThresholdPredictor(Widths(4, 9, 2))
    features, question = torch.eye(4)[None], torch.ones(1, 9)
    expected = ((network.key(features) @ network.query(question)[0]) / 16).sigmoid()
    torch.testing.assert_close(network(features, question, torch.zeros(1, 4))[0], expected)


def prompts(vlm):
    return [Prompt(VisualPrefix.of(vlm.encode(picture(n)).tokens), "Why" + "?" * n) for n in (1, 9)]


def test_the_attention_teacher_reads_the_stock_models_last_layers(vlm):
    stock = type(vlm.model).from_pretrained(vlm.name, attn_implementation="eager")
    inputs = vlm.processor(text="USER: <image>\nWhy? ASSISTANT: a", images=[picture(1)], return_tensors="pt")
    # The last three places predict " ", "a" and "."; the full stop does not count.
    weights = stock(**inputs, output_attentions=True).attentions[-1][0, :, -3:-1].sum(dim=(0, 1))
    expected = weights[inputs.input_ids[0] == vlm.config.image_token_id]
    shares = importance(vlm, Cache(), prompts(vlm), ["a.", "many more."], "attention")
    torch.testing.assert_close(shares[0], expected / expected.sum(), atol=1e-5, rtol=1e-3)
    assert vlm.decoder.config._attn_implementation == "sdpa"


def test_the_gradient_teacher_equals_the_gradient_on_an_attention_bias(vlm, monkeypatch):
    from transformers.models.llama import modeling_llama

    shares = importance(vlm, Cache(), prompts(vlm), ["a.", "many more."], "gradient")[0]
    biases, attend = [], modeling_llama.eager_attention_forward

    def biased(module, query, key, value, mask, **options):
        biases.append(torch.zeros(1, query.shape[1], 1, key.shape[2], requires_grad=True))
        return attend(module, query, key, value, mask + biases[-1], **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", biased)
    monkeypatch.setattr(vlm.decoder.config, "_attn_implementation", "eager")
    batch = vlm.batch(prompts(vlm)[:1], ["a."])
    gradients = torch.autograd.grad(vlm.answer_loss(vlm.hidden_states(batch), batch.labels), biases)
    expected = torch.stack(gradients).abs().sum(dim=(0, 2, 3))[batch.is_visual]
    torch.testing.assert_close(shares, expected / expected.sum(), atol=1e-5, rtol=1e-3)


def test_a_place_that_always_draws_attention_is_not_useful():
    shares = torch.ones(63, 64) + 30 * torch.eye(63, 64)
    shares[:, 63] = 100
    utility, ratio = teacher_targets(shares / shares.sum(dim=1, keepdim=True))
    assert utility.argmax(dim=1).tolist() == list(range(63))
    assert ratio.min() > teacher_targets(torch.full((1, 64), 1 / 64))[1] == 0.25


@pytest.mark.parametrize(
    ("unpruned", "needs", "otherwise", "expected"),
    [
        ("cat", 0, "fox", 0.7),
        ("cat", 40, "fox", 0.3),
        ("cat", 63, "fox", 0.0),
        ("dog", 30, "cat", 0.5),  # a wrong answer is its own target
    ],
)
def test_the_oracle_finds_the_most_pruning_that_keeps_the_answer(unpruned, needs, otherwise, expected):
    def answerer(asked):
        return [Answer(unpruned if needs in prompt.visual.positions else otherwise, 0) for prompt in asked]

    prompt = Prompt(VisualPrefix.of(torch.zeros(64, 1)), "What?")
    trial = AnsweredQuestion(Question("1", None, "What?", ("cat",)), prompt, unpruned, -torch.arange(64.0))
    assert oracle_ratios([trial], answerer, [0.1, 0.2, 0.3, 0.5, 0.7], 16) == [expected]


def planted(count, seed):
    """The question names the kind of token that matters, and sets the ratio."""
    generator = torch.Generator().manual_seed(seed)
    kinds, asked = (
        torch.randint(3, (count, 20), generator=generator),
        torch.randint(3, (count,), generator=generator),
    )
    features = torch.eye(8)[kinds] + 0.1 * torch.randn(count, 20, 8, generator=generator)
    ratio = 0.2 + 0.3 * asked
    oracle = torch.where(torch.arange(count) % 2 == 0, ratio, math.nan)
    utility = 0.1 + 0.8 * (kinds == asked[:, None])
    return Examples(
        list(map(str, range(count))),
        features.__getitem__,
        torch.eye(6)[asked],
        torch.zeros(count, 20),
        utility,
        ratio,
        oracle,
    )


def test_the_student_learns_question_guided_masks_and_ratios():
    network, unseen = ThresholdPredictor(Widths(8, 6, 2)), planted(50, 1)
    _, curves = distil(network, planted(200, 0), StudentSchedule(15, 16, 3e-3, 0.15), seed=0)
    utility, logits = network(unseen.features(slice(None)), unseen.question, unseen.sensitivity)
    assert ((utility > 0.5) == (unseen.teacher_utility > 0.5)).float().mean() > 0.98
    assert (logits.sigmoid() - unseen.teacher_ratio).abs().mean() < 0.03
    assert len(curves["validation_mask_loss"]) == 15
