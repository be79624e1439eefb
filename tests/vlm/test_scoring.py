import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bodhi_exp.vlm.scoring import exact_match, vqa_accuracy, word_recall


@pytest.mark.parametrize(("agreeing", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_the_official_steps(agreeing, expected):
    assert vqa_accuracy("cat", ["cat"] * agreeing + ["dog"] * (10 - agreeing)) == expected


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["cat", "dog", "fox"]), min_size=4, max_size=12))
def test_soft_accuracy_leaves_each_answer_out(answers):
    scores = [min(1, (answers[:i] + answers[i + 1 :]).count("cat") / 3) for i in range(len(answers))]
    assert vqa_accuracy("cat", answers) == pytest.approx(sum(scores) / len(scores))


@pytest.mark.parametrize(
    ("prediction", "answer"),
    [
        ("Yes.", "yes"), (" The\tCat\n", "cat"), ("Two", "2"), ("none", "0"), ("1,000", "1000"),
        ("dont", "don't"), ("t-shirt", "t shirt"), ("red, white", "red white"), ("2.5.", "2.5"), ("A.", "a"),
    ],
)  # fmt: skip
def test_spellings_that_agree(prediction, answer):
    assert vqa_accuracy(prediction, [answer] * 10) == 1


@pytest.mark.parametrize(
    ("prediction", "answer"),
    [
        ("not yes", "yes"),
        ("nothing", "no"),
        ("25", "2.5"),
        ("7", "007"),
        ("", "a"),
        ("the", "a"),
        ("-", "+"),
        ("12", "2"),
    ],
)
def test_spellings_that_differ(prediction, answer):
    assert vqa_accuracy(prediction, [answer] * 10) == exact_match(prediction, [answer]) == 0


@settings(derandomize=True, deadline=None)
@given(st.text(min_size=1).filter(lambda text: text.strip().strip(".").strip()))
def test_any_answer_agrees_with_itself(text):
    assert vqa_accuracy(text, [text] * 10) == vqa_accuracy(text, [text]) == word_recall(text, [text]) == 1


def test_recall_counts_whole_words():
    assert word_recall("The left lobes.", ["left temporal lobe"]) == pytest.approx(1 / 3)
    assert word_recall("left", ["left lung", "left"]) == 1


@pytest.mark.parametrize(("prediction", "answers"), [("a", []), ("a", "yes"), (None, ["a"]), ("2", [2] * 10)])
def test_bad_arguments_are_named(prediction, answers):
    with pytest.raises(ValueError, match="give"):
        vqa_accuracy(prediction, answers)
