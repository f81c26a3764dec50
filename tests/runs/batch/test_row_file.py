"""Reading inputs files as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optpipe.encoding import encoding_of
from optpipe.errors import InputError
from optpipe.runs.batch import file as row_file
from optpipe.runs.batch import formats

TAKEN = ("prompt", "negative_prompt", "seed")


def read(folder, name, content, taken=TAKEN):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with row_file.open_rows(folder / name) as file:
        return list(file.rows(taken, 100)), list(file.notes(taken))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt,seed\n"a, é",7\nb,\n'),
        ("A.CSV", "\ufeff Seed ; PROMPT\r\n7,0;a, é\r\n\r\n;\r\n;b"),
        ("a.csv", "sep=;\nMy prompts\n\nprompts;seed;;\ra, é;7.0;;\rb;\r"),
        ("a.csv", ',caption,seed\n0, "a, é", 7\n,caption,seed\n1,b,\n'),
        ("a.csv", 'Prompts,\n\nprompt,seed\n"a, é",7\nb,\n```'),
        ("a.txt", "Prompt\tSeed\r\na, é\t7\r\nb\t\r\n".encode("utf-16")),
        ("a.tsv", "\ufeffprompt\tseed\na, é\t7\nb\t".encode("utf-16-be")),
        ("a.csv", "prompt;seed\r\na, é;7\r\nb;\r\n".encode("cp1252")),
        ("a.jsonl", '\ufeff{"Prompt": "a, \\u00e9", "seed": "7"}\r\n\r\n"b"\r\n'),
        ("a.txt", 'id,prompt,seed\n0,"a, é",7\n1,b,\n'),
        ("a.json", json.dumps([{"prompt": "a, é", "seed": 7}, "b"], indent=2)),
        ("a.json", json.dumps([{"prompt": "a, é", "seed": 7}, {"prompt": "b"}])),
        ("rows", '{"text": "a, é", "seed": 7.0, "x": [1]}\n{"text": "b", "seed": null}'),
    ],
)
def test_each_way_of_saving_gives_the_same_rows(tmp_path, name, content):
    rows, _ = read(tmp_path, name, content)
    assert [(row.number, row.prompt, row.seed) for row in rows] == [(0, "a, é", 7), (1, "b", 101)]


def test_a_line_of_text_is_taken_as_written(tmp_path):
    lines = ["a poster, text, label", '"quoted" {braces}; a\tb', "# [red]x", "prompt"]
    rows, notes = read(tmp_path, "a.txt", "\n\n".join(lines))
    assert [(row.line, row.prompt) for row in rows] == list(zip((1, 3, 5, 7), lines, strict=True))
    assert notes == []
    assert read(tmp_path, "a.csv", "prompt\na fox, asleep\n")[0][0].prompt == "a fox, asleep"
    assert read(tmp_path, "a.txt", "207.0\n", ("label", "seed"))[0][0].label == "207"
    assert read(tmp_path, "a.jsonl", "0\n", ("label", "seed"))[0][0].label == "0"
    assert read(tmp_path, "a.txt", "5\n", ("seed",))[0][0].seed == 5


def test_json_keeps_the_spaces_of_a_prompt(tmp_path):
    item = {"prompt": " def f():\n    ", "negative_prompt": "dark ", "seed": " 7", "label": " 3 "}
    for name, content in ("a.jsonl", item), ("a.json", [item]):
        (row,), _ = read(tmp_path, name, json.dumps(content), (*TAKEN, "label"))
        assert (row.prompt, row.negative_prompt) == (item["prompt"], "dark ")
        assert (row.seed, row.label) == (7, "3")
    assert read(tmp_path, "a.jsonl", '"a "')[0][0].prompt == "a "
    assert read(tmp_path, "a.txt", " a \n")[0][0].prompt == "a"
    with pytest.raises(InputError, match="has no prompt"):
        read(tmp_path, "a.jsonl", '" "')


def test_windows_1252_is_read_and_noted(tmp_path):
    prompts = ["une crêpe à Noël", "“Füße” für 5 €", "½ señor"]
    rows, notes = read(tmp_path, "a.csv", "\r\n".join(["prompt", *prompts]).encode("cp1252"))
    assert [row.prompt for row in rows] == prompts
    assert "Windows-1252. If 'crêpe' is not" in notes[0]
    late = "a fox\n" * 20_000 + "café"
    assert read(tmp_path, "a.txt", late.encode("cp1252"))[0][-1].prompt == "café"


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.text(st.sampled_from(list("a ,{|é°ñ★\u00d7狐🦊")), min_size=1, max_size=12))
def test_valid_utf8_is_never_taken_for_windows_1252(text):
    assert encoding_of(text.encode()) == "utf_8"


@pytest.mark.parametrize("label", ["1,000", "1.000", "1,5"])
def test_a_label_that_may_be_another_number_is_refused(tmp_path, label):
    for name, content in ("a.txt", f"7\n{label}"), ("a.csv", f'label,seed\n"{label}",1'):
        with pytest.raises(InputError, match=f"line 2: The label cannot be '{label}'"):
            read(tmp_path, name, content, ("label", "seed"))


def test_a_row_that_only_starts_like_a_total_is_read(tmp_path):
    rows, _ = read(tmp_path, "a.csv", "task,prompt\nsum,Sum this up\n,total eclipse\n,Total WAR")
    assert [row.prompt for row in rows] == ["Sum this up", "total eclipse", "Total WAR"]


def test_quotes_in_a_file_that_quotes_nothing(tmp_path):
    said = '"Hello" she said'
    for name, content in ("a.tsv", f"prompt\tseed\n{said}\t7\nb\t"), ("a.csv", f"text\n{said}\nb"):
        rows, _ = read(tmp_path, name, content)
        assert [(row.line, row.prompt) for row in rows] == [(2, said), (3, "b")]


def test_a_doubtful_reading_is_noted(tmp_path):
    for first in ("id,prompt", "file_name,caption", "id\ttext", "id,label", '["a", "b"]'):
        assert "line 1: This is read as a row" in read(tmp_path, "a.txt", f"{first}\n1,a")[1][0]
    assert "closes on line 4" in read(tmp_path, "a.tsv", 'prompt\n"a\nb\nc"')[1][0]


def test_a_large_array_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ARRAY", 5)
    assert len(read(tmp_path, "a.json", '["a"]')[0]) == 1
    with pytest.raises(InputError, match="Convert it to JSON Lines"):
        read(tmp_path, "a.json", '["ab"]')


def test_what_is_ignored_is_named(tmp_path):
    content = "Title\nNegative Prompt,prompt,label,steps\ndark,a,1,2\n,b,1,2\n"
    rows, notes = read(tmp_path, "a.csv", content)
    assert [row.negative_prompt for row in rows] == ["dark", ""]
    assert "'label', 'steps'" in notes[0]
    assert "above the header, to line 1" in notes[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "has no rows"),
        ("a.csv", "prompt,seed\n", "has no rows"),
        ("a.csv", "a fox,1\n", "line 1: There is no header"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: There are two columns named prompt"),
        ("a.csv", 'prompt,seed\n"a\nb",1\na, fox,2\n', "line 4: This row has more cells"),
        ("a.csv", 'prompt,seed\na,1\n"b,2\nc,3\n', "line 3: This row cannot be read"),
        ("a.csv", "prompt,seed\na,1\n,2\n", "line 3: This row has no prompt"),
        ("a.csv", "label,seed\n1,1\n", "line 2: This row has no prompt.*'label'"),
        ("a.csv", "prompt,seed\na,1.23E+15\n", "line 2: The seed cannot be"),
        ("a.csv", "prompt,seed\na,1.000\n", "line 2: The seed cannot be"),
        ("a.csv", f"prompt,seed\na,{2**63}\n", "line 2: The seed cannot be"),
        ("a.csv", "prompt,negative,seed\na,dark,1\nb,2\n", "line 3: .* only 2 of the header's 3"),
        ("a.csv", "prompt,seed\na,1\n\nExported on Monday\n", "line 4: .* only 1 of"),
        ("a.csv", "prompt,seed\na,1\nb,2\nTotal,3\n", "line 4: 'Total' looks like a totals row"),
        ("a.csv", "id;prompt;seed\n1;a;1\n;Summe:;1.234,5\n2;b;2", "line 3: .* a totals row"),
        ("a.csv", "prompt\na\nGrand total: 1\n", "line 3: .* a totals row"),
        ("a.csv", "prompt,seed\na,1\nTotal (1 row),1\n", "line 3: .* a totals row"),
        ("a.csv", "prompt,cost\na,2 EUR\nTotal prompts,2 EUR\n", "line 3: .* a totals row"),
        ("a.txt", "a\nрыжая лиса спит\n".encode("cp1251"), "line 2: This is not UTF-8"),  # noqa: RUF001
        ("a.txt", "a\n睡觉的狐狸\n".encode("gbk"), "line 2: This is not UTF-8"),
        ("a.txt", "a\nb".encode("utf-16")[:-1], "line 1: This is not UTF-8"),
        ("a.xlsx", b"PK\3\4\0\0", "line 1: This is not UTF-8"),
        ("a.jsonl", '"a"\n{"prompt": "b",}', "line 2: This is not JSON"),
        ("a.jsonl", '[{"prompt": "b"}]', "line 1: This is not an object"),
        ("a.json", json.dumps([{"prompt": "a"}, {"seed": 1}], indent=2), "line 5: This row has no"),
        ("a.json", '[\n"a",\n"b" "c"]', "line 3: This is not JSON"),
        ("a.json", "[]", "has no rows"),
        (
            "a.jsonl",
            '{"prompt": "a"}\n{"text": "b"}',
            "line 2: .*'text' where others have 'prompt'",
        ),
        ("a.csv", "a fox,red\na cat,blue\na poster,text\na dog,tan\n", "There is no header"),
        ("a.tsv", 'prompt\tseed\n"a\t1\nb\t2\nc"\t3\n', "line 2: A quote opens.*line 4"),
        ("a.jsonl", "[" * 100_000, "line 1: This is not JSON"),
        ("a.jsonl", '{"prompt": ["a"]}', "line 1: The prompt must be one text"),
        ("a.jsonl", '{"prompt": "a", "seed": 1e17}', "line 1: The seed cannot be"),
        ("a.jsonl", '{"prompt": "\\ud800"}', "line 1: The prompt holds an escape"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("limit", "fits"), [("MAX_ROWS", 2), ("MAX_LINE", 11), ("MAX_BYTES", 20), ("MAX_COLUMNS", 2)]
)
def test_limits(tmp_path, monkeypatch, limit, fits):
    owner = formats if limit == "MAX_LINE" else row_file
    content = "prompt,seed\na,1\nb,2\n"
    monkeypatch.setattr(owner, limit, fits)
    assert len(read(tmp_path, "a.csv", content)[0]) == 2
    monkeypatch.setattr(owner, limit, fits - 1)
    with pytest.raises(InputError, match="limit"):
        read(tmp_path, "a.csv", content)


_LETTERS = st.sampled_from(list("ab ,;\t|\"'\n\\{}é狐🦊\u2028"))
_ROWS = st.lists(
    st.tuples(st.text(_LETTERS, max_size=8).map(str.strip).filter(bool), st.integers(0, 2**63 - 1)),
    min_size=1,
    max_size=4,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    _ROWS,
    st.sampled_from([",", ";", "\t", "json"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_what_the_standard_library_writes_is_read_back(
    tmp_path_factory, rows, delimiter, encoding, ending
):
    text = io.StringIO()
    if delimiter == "json":
        for prompt, seed in rows:
            print(json.dumps({"prompt": prompt, "seed": seed}, ensure_ascii=False), file=text)
    else:
        csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
            [("prompt", "seed"), *rows]
        )
    content = text.getvalue().replace("\n", ending).encode(encoding)
    if delimiter == "\t" and any({"\t", "\n"} <= set(prompt) for prompt, _ in rows):
        with pytest.raises(InputError, match="tabs and line breaks"):
            read(tmp_path_factory.getbasetemp(), "rows", content)
        return
    found, _ = read(tmp_path_factory.getbasetemp(), "rows", content)
    assert [(row.prompt, row.seed) for row in found] == rows
