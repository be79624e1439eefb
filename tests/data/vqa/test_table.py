import csv
import io
import json
from dataclasses import dataclass, fields, replace

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.mixed import Mixed
from bodhi_exp.data.vqa.source import VqaSource
from bodhi_exp.data.vqa.table import VqaTable

HEADER = ["image", "question", "answer"]
ROWS = [
    ["a.png", "Who, if anyone; is there?", "None"],
    ["a.png", 'Which "code"?', "007"],
    ["b é.png", "=Region?", "NA"],
    ["b é.png", "How many?", "2"],
]


@pytest.fixture(autouse=True)
def images(save_image):
    save_image("a.png", 0)
    save_image("b é.png", 1)


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return VqaTable(root=str(path), **options).questions()


def cells(questions):
    return [[q.photo.name, q.text, *q.answers] for q in questions]


FORMS = {
    "clean.csv": as_csv([HEADER, *ROWS]),
    "bom.csv": as_csv([HEADER, *ROWS]).encode("utf-8-sig"),
    "windows.CSV": as_csv([HEADER, *ROWS]).encode("cp1252"),
    "utf16.tsv": as_csv([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "semicolons.csv": "sep=;\n" + as_csv([["IMAGE", " Question ", "Answer"], *ROWS], delimiter=";"),
    "empty-rows.csv": as_csv([["My questions"], [], HEADER, ROWS[0], [], ["", "", ""], *ROWS[1:], []]),
    "lines.jsonl": "\r\n\r\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in ROWS).replace(
        '"2"', "2"
    ),
    "list.json": json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS], indent=1),
    "table.parquet": pd.DataFrame(ROWS, columns=["Image", "Question", "Answer"]).to_parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_files_questions(tmp_path, name):
    assert cells(read(tmp_path / name, FORMS[name])) == ROWS


words = (
    st.text("ab,;\"'=<\\0.é ", min_size=1, max_size=8).map(lambda text: " ".join(text.split())).filter(bool)
)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(words, words), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_a_csv_file(tmp_path, pairs, delimiter):
    rows = [["a.png", *pair] for pair in pairs]
    assert cells(read(tmp_path / "t.csv", as_csv([HEADER, *rows], delimiter=delimiter))) == rows


@pytest.mark.parametrize(
    "rows",
    [
        [["image", "question", "answers"], ["a.png", "What?", '["x", "x", "y", "007"]']],
        [["image", "question", "answers"], ["a.png", "What?", "['x', 'x', 'y', '007']"]],
        [
            ["image", "question", "answer 1", "answer_2", "answer3", "answer4"],
            ["a.png", "What?", "x", "x", "y", "007"],
        ],
    ],
)
def test_several_answers_are_scored_softly(tmp_path, rows):
    (question,) = read(tmp_path / "t.csv", as_csv(rows))
    assert (question.answers, question.score) == (("x", "x", "y", "007"), "soft")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,question,answer\na.png,Red, or blue?,red\n", "line 2 has more cells"),
        ("image,question,answer\na.png,What?,\n", "line 2 has no answer"),
        ('image,question,answer\na.png,What?,"red\na.png,Who?,me\n', "quotation marks"),
        ("image,question,answers\na.png,What?,['a' 'b']\n", "cannot read the answers"),
        ("image,text,answer\na.png,What?,red\n", "no header with a question column"),
        ("image,question,answer,Answer\na.png,What?,a,b\n", "several columns named answer"),
        ("image,question,answer\nlost.png,What?,red\n", r"lost\.png"),
        ("image,question,answer\n", "no question"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "t.csv", content)


def test_a_file_beyond_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"dataset\.max_file_gb"):
        read(tmp_path / "t.csv", FORMS["clean.csv"], max_file_gb=1e-8)


def test_damaged_images_are_skipped_and_counted_on_request(tmp_path):
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:100])
    (tmp_path / "t.csv").write_text(FORMS["clean.csv"], encoding="utf-8")
    source = VqaTable(root=str(tmp_path), skip_unreadable=True)
    assert (cells(source.questions()), source.counts()) == (ROWS[2:], {"images_skipped": 1})


def test_splits_and_limits_go_by_content_not_by_name(tmp_path, save_image):
    names = [save_image(f"{seed}.{suffix}", seed).name for suffix in ("png", "bmp") for seed in range(30)]
    (path := tmp_path / "t.csv").write_text(as_csv([HEADER, *([name, "What?", "x"] for name in names)]))
    train, test = (
        {q.photo.name for q in VqaTable(root=str(path)).questions(side)} for side in ("train", "test")
    )
    assert train | test == set(names) and 0 < len(test) < len(train)
    assert not {name.split(".")[0] for name in train} & {name.split(".")[0] for name in test}
    assert len({q.content for q in VqaTable(root=str(path), limit=5).questions("train")}) == 5


def test_a_mixture_keeps_each_parts_scoring_and_groups_shared_images(tmp_path):
    (path := tmp_path / "t.csv").write_text(FORMS["clean.csv"], encoding="utf-8")
    parts = {"x": VqaTable(root=str(path)), "y": VqaTable(root=str(path), score="recall", limit=1)}
    questions = Mixed(parts=parts).questions()
    assert [q.id for q in questions] == ["x/1", "x/2", "y/1", "y/2", "x/3", "x/4"]
    assert [q.score for q in questions[1:3]] == ["exact", "recall"]


@dataclass(frozen=True, kw_only=True)
class OneQuestion(VqaSource):
    question: Question

    def subsets(self):
        return {"all": lambda: [self.question]}


def test_the_fingerprint_follows_every_field_of_a_question_and_not_where_its_image_lies(tmp_path, save_image):
    first = Question("1", Photo("a", tmp_path / "a.png"), "Is it sound?", ("yes",))
    changes = {
        "id": "2", "photo": Photo("a", tmp_path / "b é.png"), "text": "Is it not?", "answers": ("no",),
        "score": "recall", "kind": "closed", "attributes": {"organ": "head"}, "image_id": "7",
    }  # fmt: skip

    def matches(**changed):
        sources = (OneQuestion(question=one) for one in (first, replace(first, **changed)))
        return len({source.fingerprint() for source in sources}) == 1

    assert [field.name for field in fields(Question) if matches(**{field.name: changes[field.name]})] == []
    assert matches(photo=Photo("a", save_image("moved/a.png", 0)))
