"""Tables as other projects and tools write them give the clean table's questions."""

import json

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import read_text
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.vqa.table import VqaTable
from tests.data.vqa.test_benchmarks import release
from tests.data.vqa.test_table import HEADER, ROWS, as_csv, cells, images, read  # noqa: F401
from tests.vlm.tiny import noise_image

PAIRS = [("Is it open?", "No"), ("Which code?", "007")]
CLEAN = [["a.png", *pair] for pair in PAIRS]
SHORT = "\nAnswer the question using a single word or phrase."


def turns(speaker, words, names, first=lambda text: f"<image>\n{text}{SHORT}", other=str):
    said = [first(PAIRS[0][0]), *map(other, [PAIRS[0][1], *PAIRS[1]])]
    return [{speaker: name, words: text} for name, text in zip(names * 2, said, strict=True)]


def parts(text):
    return [{"type": "text", "text": text}]


ROLES = "role", "content", ["user", "assistant"]
LAYOUTS = {
    "llava": [{"id": 7, "image": "a.png", "conversations": turns("from", "value", ["human", "gpt"])}],
    "sharegpt": [{"images": ["a.png"], "messages": [{"role": "system", "content": "Hi"}, *turns(*ROLES)]}],
    "chat": {"messages": turns(*ROLES, lambda t: [{"type": "image", "image": "a.png"}, *parts(t)], parts)},
    "textvqa": {"dataset_type": "val", "data": [{"image_id": "a", "question": q, "answers": [a]} for q, a in PAIRS]},
    "chartqa": [{"imgname": "a.png", "query": q, "label": a} for q, a in PAIRS],
    "aokvqa": [{"image_id": "a", "question": q, "choices": ["x"], "direct_answers": [a]} for q, a in PAIRS],
    "clevr": {"info": {}, "questions": [{"image_filename": "a.png", "question": q, "answer": a} for q, a in PAIRS]},
    "gqa": {q: {"imageId": "a", "question": q, "answer": a} for q, a in PAIRS},
    "genome": [{"id": "a", "qas": [{"question": q, "answer": a} for q, a in PAIRS]}],
    "visual7w": {"images": [{"filename": "a.png", "qa_pairs": [{"question": q, "answer": a} for q, a in PAIRS]}]},
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
def test_well_known_layouts(tmp_path, name):
    questions = read(tmp_path / "t.json", json.dumps(LAYOUTS[name]))
    assert cells(questions) == CLEAN and len({question.id for question in questions}) == 2


def test_conversations_with_embedded_images(tmp_path):
    texts = [{"user": question, "assistant": answer} for question, answer in PAIRS]
    import datasets

    features = datasets.Features(
        images=[datasets.Image()], texts=[{side: datasets.Value("string") for side in texts[0]}]
    )
    rows = {"images": [[noise_image(3)]], "texts": [texts]}
    datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "t.parquet")
    questions = read(tmp_path / "t.parquet")
    assert [(q.text, q.answer) for q in questions] == PAIRS
    assert questions[1].photo.load().tobytes() == noise_image(3).tobytes()


def test_conversations_without_one_image_are_counted(tmp_path, capsys):
    (usual,) = LAYOUTS["llava"]
    records = [usual, usual | {"image": None}, usual | {"image": ["a.png", "a.png"]}]
    (tmp_path / "t.json").write_text(json.dumps(records))
    source = VqaTable(root=str(tmp_path))
    assert cells(source.questions()) == CLEAN and "without image are left out: 2" in capsys.readouterr().err
    assert source.counts() == {
        "images_skipped": 0,
        "questions_without_image": 2,
        "questions_with_several_images": 2,
    }


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "lists"])
def test_every_form_of_pandas_json(tmp_path, orient):
    rows = [row for row in ROWS for _ in range(3)]  # past row 10, which sorts before row 2 as text
    table = pd.DataFrame(rows, columns=HEADER)
    text = json.dumps(table.to_dict("list")) if orient == "lists" else table.to_json(orient=orient)
    assert cells(read(tmp_path / "t.json", text)) == rows


def test_settings_name_the_columns(tmp_path):
    rows = [["Foto", "Frage", "Lösung", "answer", "Teil"], *([*row, "no", "B"] for row in ROWS)]
    columns = {"image": "foto", "question": "Frage", "answer": "Lösung", "split": "Teil", "id": None}
    assert cells(read(tmp_path / "t.csv", as_csv(rows), columns=columns, subset="b")) == ROWS
    with pytest.raises(InputError, match=r"columns\.split=Tiel is not a column.*Nearest: teil"):
        read(tmp_path / "t.csv", columns=columns | {"split": "Tiel"})
    with pytest.raises(InputError, match=r"^columns=picture is not known"):
        read(tmp_path / "t.csv", columns={"picture": "Foto"})


def test_an_id_finds_its_one_image(tmp_path, save_image):
    name = save_image("val2017/000000000042.jpg", 2).relative_to(tmp_path).as_posix()
    table = json.dumps([{"image_id": 42, "question": "Q?", "answer": "x"}])
    assert cells(read(tmp_path / "t.json", table)) == [[name, "Q?", "x"]]
    save_image("other/42.png", 3)
    with pytest.raises(InputError, match=r"may be other/42\.png or val2017.*dataset\.images"):
        read(tmp_path / "t.json")
    with pytest.raises(
        InputError, match=r"Cannot read the image .*42\.png"
    ):  # a whole name is never looked for
        read(tmp_path / "t.json", table.replace("42", '"42.png"'))


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ("['cat', 'kitten']", ("cat", "kitten")),
        ('["cat", "it\'s"]', ("cat", "it's")),
        ("[{'answer': 'cat'}, {'answer': 'dog'}]", ("cat", "dog")),
        ("[1, 2]", ("[1, 2]",)),
        ("[blank]", ("[blank]",)),
    ],
)
def test_a_list_in_the_answer_column(tmp_path, cell, answers):
    assert read(tmp_path / "t.csv", as_csv([HEADER, ["a.png", "Q?", cell]]))[0].answers == answers


def test_a_tsv_without_quoting(tmp_path):
    rows = [["a.png", '"Stop" or "Go"', "x"], ["a.png", '"Which size?', "y"], ["a.png", "How long?", '5"']]
    assert cells(read(tmp_path / "t.tsv", "\n".join(map("\t".join, [HEADER, *rows])))) == rows
    ragged = "\r\n".join(map("\t".join, [[*HEADER, "note"], *rows]))
    assert cells(read(tmp_path / "t.tsv", ragged)) == rows


texts = st.text('a" ,', min_size=1, max_size=6).map(lambda text: " ".join(text.split())).filter(bool)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_any_text_survives_a_tsv_without_quoting(tmp_path, pairs):
    rows = [["a.png", f"{question}?", f"{answer}."] for question, answer in pairs]
    assert cells(read(tmp_path / "t.tsv", "\n".join(map("\t".join, [HEADER, *rows])))) == rows


def test_a_quoted_tsv_cell_may_hold_a_line_break_or_a_tab(tmp_path):
    text = as_csv([HEADER, ["a.png", 'One\n"two"', "x\ty"]], delimiter="\t")
    assert cells(read(tmp_path / "t.tsv", text)) == [["a.png", 'One "two"', "x y"]]


@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ("Q?,,\"('cat', 'kitten')\"", ("cat", "kitten")),
        ('Q?,,"(1, 2)"', ("(1, 2)",)),
        ("How many?,\"['2', '3']\",3", ("3",)),
        ("A cat or B dog?,\"['cat', 'dog']\",B", ("B",)),
    ],
)
def test_answers_that_only_look_like_text_or_like_a_choice(tmp_path, save_image, row, answers):
    save_image("a.png", 0)
    (path := tmp_path / "t.csv").write_text(f"image,question,choices,answer\na.png,{row}")
    assert VqaTable(root=str(path)).questions()[0].answers == answers


SENTENCES = {
    "gbk": [("图片里的动物是什么颜色的？", "黑色和白色"), ("这个人在做什么运动？", "他在打网球")],  # noqa: RUF001
    "shift_jis": [("この写真の動物は何色ですか", "黒と白です"), ("この人は何をしていますか", "テニスをしています")],
    "cp1252": [("Is the café open?", "naïve")],
    "cp1251": [("Какого цвета животное на фотографии?", "чёрное и белое"), ("Что делает человек?", "играет в теннис")],
}  # fmt: skip


@pytest.mark.parametrize(
    "text",
    ["Größe\nÅÄÖ", "µm\n±5°", "5\n≥3", "a+AGEAYgBj-b c+ZeVnLIqe- x", "", "a," * 150_000 + "é"],
    ids=range(6),
)
def test_utf8_is_never_taken_for_another_encoding(tmp_path, warned, text):
    (tmp_path / "t.txt").write_bytes(text.encode())
    assert read_text(tmp_path / "t.txt") == text and not warned()


@pytest.mark.parametrize("encoding", SENTENCES)
def test_another_encoding_is_named_by_every_run_or_is_set(tmp_path, capsys, encoding):
    rows = [["a.png", *pair] for pair in SENTENCES[encoding]]
    (path := tmp_path / "t.csv").write_bytes(as_csv([HEADER, *rows]).encode(encoding))
    for named in (None, None, encoding):
        warn_once.cache_clear()
        (source := VqaTable(root=str(path), encoding=named)).keep_in(Cache(tmp_path / "cache"))
        assert cells(source.questions()) == rows
        assert ("dataset.encoding" in capsys.readouterr().err) == (named is None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.json", "[" * 100_000, "nested too deeply"),
        ("t.jsonl", '{"a":' * 100_000, "nested too deeply"),
        ("t.csv", f"image,question,answers\na.png,Q?,{'[' * 5000}", "cannot read the answers"),
        ("t.json", '[{"image": "a.png", "text": "Q?"}]', r"among image, text: .*columns\.question"),
        ("t.json", '[{"image": "a.png", "question": "Q?", "label": "no"}]', r"columns\.answer"),
        ("t.json", '{"image": ["a.png"], "question": ["A?", "B?"], "answer": ["x"]}', "unequal length"),
        ("t.json", '[{"image": "a.png", "question": "Q?", "choices": ["x", "y"], "answer": 1}]', "of a choice"),
        ("t.json", '[{"image": "a.png", "question": "Q?", "options": ["x", "y"], "answer": "B"}]', "of a choice"),
        ("t.csv", "image,question,choices,answer\na.png,Q?,\"['x', 'y']\",1", "of a choice"),
        ("t.csv", "image,question,A,B,answer\na.png,Q?,cat,dog,A", "of a choice"),
        ("t.json", '[{"image": "a.png", "conversations": [{"from": "human", "value": "Q?"}]}]', "no answer"),
        ("t.json", '[{"image": "a.png", "conversations": [{"from": "bot", "value": "x"}]}]', "from 'bot'"),
    ],
    ids=lambda value: value[:24],
)  # fmt: skip
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


def test_answers_as_a_hugging_face_sequence(tmp_path):
    answers = {"answer": ["x", "y"], "answer_id": [1, 2]}
    release(tmp_path / "t.parquet", image=["a.png"], question=["Q?"], answers=[answers])
    assert cells(read(tmp_path / "t.parquet")) == [["a.png", "Q?", "x", "y"]]
