"""Borrowed and off-topic questions in the student's training."""

import math
from dataclasses import replace

import pytest
import torch

from bodhi_exp.client.probes import off_topic_questions
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.selection import questions_of
from bodhi_exp.pruning.checkpoint import Checkpoint
from bodhi_exp.pruning.network import ThresholdPredictor, Widths, ratio_of
from bodhi_exp.pruning.training.distillation import distillation_losses
from bodhi_exp.pruning.training.examples import OFF_TOPIC, questions_to_borrow
from bodhi_exp.pruning.training.teacher import attention_shares
from bodhi_exp.pruning.training.trainer import Trainer
from bodhi_exp.vlm.sequences import VisualPrefix
from tests.pruning.small_run import context, make_data, picture, train
from tests.pruning.test_learning import planted


def test_attention_shares_are_the_stock_models_attention_from_the_prompts_last_token(vlm):
    stock, texts = (
        type(vlm.model).from_pretrained(vlm.name, attn_implementation="eager"),
        ["Why?", "And what else?"],
    )
    shares = attention_shares(vlm, Cache(), VisualPrefix.of(vlm.encode(picture(1)).tokens), texts)
    for text, found in zip(texts, shares, strict=True):
        inputs = vlm.processor(
            text=f"USER: <image>\n{text} ASSISTANT:", images=[picture(1)], return_tensors="pt"
        )
        weights = stock(**inputs, output_attentions=True).attentions[-1][0, :, -1].sum(dim=0)
        expected = weights[inputs.input_ids[0] == vlm.config.image_token_id]
        torch.testing.assert_close(found, expected / expected.sum(), atol=1e-5, rtol=1e-3)


def test_an_image_borrows_new_questions_from_those_most_like_it():
    images = [[Question(text, None, text, ()) for text in own] for own in ("ab", "bc", "de", "f")]
    looks = torch.tensor([[1, 0], [1, 0.2], [-1, 0.5], [-1, -0.1]])
    found = ["".join(q.text for q in lent) for lent in questions_to_borrow(images, looks, 2)]
    assert found == ["cf", "ad", "fb", "de"]
    assert questions_to_borrow(images[:1], looks[:1], 2) == [[]]


def test_a_row_without_a_target_adds_nothing_to_that_loss():
    network, examples = ThresholdPredictor(Widths(8, 6, 2)), planted(6, 0)
    gaps = replace(
        examples,
        teacher_utility=examples.teacher_utility.index_fill(0, torch.tensor([3]), math.nan),
        teacher_ratio=examples.teacher_ratio.index_fill(0, torch.tensor([5]), math.nan),
    )
    losses = distillation_losses(network, gaps, torch.arange(6))
    for branch, rows in enumerate([[0, 1, 2, 4, 5], [0, 1, 2, 3, 4]]):
        expected = distillation_losses(network, examples, torch.tensor(rows))[branch]
        torch.testing.assert_close(losses[branch], expected)
    losses.sum().backward()
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None)


def test_the_probes_are_not_taught(tmp_path):
    probes = off_topic_questions(questions_of(make_data(tmp_path, range(30))[0], "all"), 0)
    assert len({probe.text for probe in probes}) > 6 and not {probe.text for probe in probes} & set(OFF_TOPIC)


@pytest.fixture
def students(monkeypatch):
    """Each student's trainer and targets, as they are made."""
    calls, student = [], Trainer.student

    def watched(self, targets, *rest, **options):
        calls.append((self, targets))
        return student(self, targets, *rest, **options)

    monkeypatch.setattr(Trainer, "student", watched)
    return calls


def test_a_folds_own_images_neither_borrow_nor_lend(tmp_path_factory, tmp_path, students):
    train(tmp_path_factory, context(tmp_path), make_data(tmp_path), folds=2, borrowed_questions=4)
    assert len(students[0][1].borrowed) == 40
    for (_, targets), member in zip(students, Checkpoint.load(tmp_path).members, strict=True):
        assert targets.borrowed and len(member.ratio_logits) == len(targets.questions)
        images = {question.content for question in targets.questions}
        assert all(one.image.content in images and one.question.content in images for one in targets.borrowed)


def test_off_topic_questions_are_taught_a_higher_ratio(tmp_path_factory, tmp_path, students):
    def ratio(name, **options):
        (folder := tmp_path / name).mkdir()
        train(tmp_path_factory, context(folder), make_data(folder), epochs=30, validation=0, **options)
        trainer, network = students[-1][0], Checkpoint.load(folder).members[0].network
        asked = torch.stack([trainer.encoders.question(trainer.cache, text) for text in OFF_TOPIC])
        features = trainer.vlm.encode(picture(0)).features.expand(len(asked), -1, -1)
        return ratio_of(network(features, asked, torch.zeros(features.shape[:2]))[1]).mean()

    assert ratio("taught", off_topic=True) > ratio("plain") + 0.1
