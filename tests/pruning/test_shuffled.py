from dataclasses import dataclass, replace

import pytest
import torch

from bodhi_exp.pruning.base import AtRatio, Selection
from bodhi_exp.pruning.dtp import Dtp
from bodhi_exp.pruning.peers import DivPrune
from bodhi_exp.pruning.shuffled import other_questions
from bodhi_exp.reporting.page import Table
from bodhi_exp.tasks.prune import prune
from tests.pruning.small_run import context, make_data, trained
from tests.vlm.tiny import tiny_vlm


@dataclass(frozen=True, kw_only=True)
class FromTheDigit(AtRatio):
    """Starts at the digit in the question."""

    def select(self, view):
        start = sum(int(letter) for letter in view.question if letter.isdigit())
        return Selection(start + torch.arange(self.count(view)))


@pytest.fixture
def run(tmp_path_factory, tmp_path):
    def run(policy, data, **options):
        vlm = tiny_vlm(tmp_path_factory, max_new_tokens=2)
        outcome = prune(vlm=vlm, dataset=data, pruning=policy, timed_questions=0, examples=0, **options).run(
            context(tmp_path)
        )
        return outcome.metrics, {b.name: b.frame for b in outcome.page.blocks if isinstance(b, Table)}

    return run


def test_the_other_question_is_seeded_and_never_asked_of_the_same_image(tmp_path):
    questions = make_data(tmp_path)[0].questions()
    swaps = other_questions(questions, 0)
    asked = {(question.content, question.text) for question in questions}
    assert set(swaps) == asked and not {(image, text) for (image, _), text in swaps.items()} & asked
    assert swaps == other_questions(questions[::-1], 0) != other_questions(questions, 1)
    assert not other_questions(questions[:2], 0)
    assert not other_questions([replace(q, text=["Why?", "why? "][q.id > "5"]) for q in questions], 0)


def test_the_policy_sees_the_other_question_and_the_model_the_true_one(run, tmp_path):
    metrics, tables = run(FromTheDigit(), make_data(tmp_path, range(4))[0])
    true, control = tables["records"], tables["records_shuffled_question"]
    assert control["question"].equals(true["question"])
    assert [kept.split()[0] for kept in control["kept"]] == [text[-2] for text in control["question_shown"]]
    assert metrics["lead_over_shuffled_question"] == pytest.approx((true["score"] - control["score"]).mean())
    assert "shuffled question" in tables["comparison"]["policy"].tolist()


def test_each_question_keeps_its_own_number_of_tokens(run, tmp_path_factory):
    folder, data = trained(tmp_path_factory)
    _, tables = run(Dtp(checkpoint=folder, budget=0.5), data)
    assert tables["records_shuffled_question"]["tokens"].equals(tables["records"]["tokens"])


@pytest.mark.parametrize(("policy", "wanted"), [(DivPrune(), True), (FromTheDigit(), False)])
def test_there_is_no_control_for_a_policy_that_reads_no_question_or_if_it_is_off(
    run, tmp_path, policy, wanted
):
    metrics, _ = run(policy, make_data(tmp_path, range(2))[0], shuffled_question=wanted)
    assert "accuracy_shuffled_question" not in metrics
