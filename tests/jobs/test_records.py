"""Prompt files, as people save them."""

import csv
import io
import itertools
import json
import logging
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_gen import InputError
from optimum_gen.jobs.lines import MAX_RECORD_CHARACTERS
from optimum_gen.jobs.records import read_records

ROWS = [
    {"id": "a", "prompt": "The café, then; €5", "max_new_tokens": 12, "temperature": 0.7, "do_sample": True},
    {"id": "b", "prompt": 'two\nlines, "quoted"', "max_new_tokens": 8},
]
TABLE = (
    "id,prompt,max_new_tokens,temperature,do_sample\n"
    'a,"The café, then; €5",12,0.7,true\n'
    'b,"two\nlines, ""quoted""",8,,\n'
)
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CLEAN = {"csv": TABLE, "jsonl": LINES, "json": json.dumps(ROWS, ensure_ascii=False, indent=2)}
SAVINGS = {
    "utf-8": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no-last-break": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(suffix, data, **keywords):
        path = tmp_path / f"prompts.{suffix}"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return list(read_records(str(path), **keywords))

    return read


def as_rows(records):
    return [{"id": record.id, "prompt": record.prompt, **record.settings} for record in records]


def prompts(records):
    return [record.prompt for record in records]


@pytest.mark.parametrize("saving", SAVINGS)
def test_every_way_of_saving_gives_the_same_records(read, saving):
    for suffix, text in CLEAN.items():
        assert as_rows(read(suffix, SAVINGS[saving](text))) == ROWS
    assert prompts(read("txt", SAVINGS[saving](" The café \n\nSecond, line\n"))) == [" The café ", "Second, line"]


@pytest.mark.parametrize(
    "text",
    [
        'ID;Prompt;Max New Tokens;Temperature;do_sample\na;"The café, then; €5";12,0;0,7;TRUE\n;;;;\n'
        'b;"two\nlines, ""quoted""";8;;\n',
        TABLE.replace("id,prompt,", " Id , PROMPT,"),
        "Prompt\nExported on Monday, by the team\n\n" + TABLE,
        "sep=,\n" + TABLE,
        TABLE.replace("true\n", "true,,\n").replace(",8,,", ",8"),
        TABLE.replace("prompt", "Question", 1),
        "Monday's run\nDetails,,Values,,\n" + TABLE.replace("prompt", "Question", 1),
        TABLE.replace("true\n", "true\n\ufeff" + TABLE.splitlines(keepends=True)[0]),
    ],
    ids=["semicolons", "header", "title", "sep", "ragged", "other-name", "other-name-title", "joined"],
)
def test_tables_as_spreadsheets_write_them(read, text):
    assert as_rows(read("csv", text)) == ROWS


@pytest.mark.parametrize(
    "text",
    ["prompt\nHello, world\nBye\n", "Monday\nText \nHello, world\nBye\n", ',question\n0,"Hello, world"\n1,Bye\n'],
)
def test_one_column_of_text(read, text):
    assert prompts(read("csv", text)) == ["Hello, world", "Bye"]


@pytest.mark.parametrize("layout", ["id\tprompt\n1\t{}\n2\t{}\n", 'id,prompt\n1,"{}"\n2,"{}"\n', "prompt\n{}\n{}\n"])
@pytest.mark.parametrize("text", ["def chat(model, messages, seed):", "Fill in: | n | prompt | answer |"])
def test_a_prompt_that_names_the_column_is_no_header(read, layout, text):
    assert prompts(read("csv", layout.format(text, "Bye"))) == [text, "Bye"]
    assert prompts(read("csv", layout.format("Hello", text))) == ["Hello", text]


@pytest.mark.parametrize("word", ["prompt", "messages", "text", "id"])
@pytest.mark.parametrize("title", ["", "Monday's run\n", "Monday's run,,\n,,\n"])
@pytest.mark.parametrize("header", ["id,text,kind", ",sentence,kind", "number,Text,Kind (1-5)"])
def test_a_row_of_data_is_never_the_header(read, word, title, header):
    for place, text, gap in itertools.product(range(3), ("Name a bird.", "bird"), ("\n", "\n\n")):
        rows = [["a", "Rain?", "question"], ["b", "Dark", "order"], ["c", "Count", "order"]]
        rows[place][1:] = text, word
        table = title + gap.join([header, *map(",".join, rows)])
        with pytest.raises(InputError, match="--column_name"):
            read("csv", table)
        assert prompts(read("csv", table, column_name=header.split(",")[1])) == [row[1] for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        "Name a bird.,prompt\nWhat is rain?,question\n",
        "What is rain?,question\nbird,prompt\nWhy?,question\n",
        "Hello\nHow are you?\nprompt\nBye\n",
        "Hello\nHow are you?\ntext\nBye\n",
        "text,n\nhello,1\nbye,now,then\nagain,2\nmore,3\n",
    ],
)
def test_rows_are_not_dropped_to_find_a_header(read, text):
    with pytest.raises(InputError):
        read("csv", text)


def test_a_column_of_words_may_hold_a_columns_name(read):
    assert prompts(read("csv", "text\nquick\nprompt\nslow\n")) == ["quick", "prompt", "slow"]
    assert prompts(read("csv", "prompt,Is it right?\na,yes\n", column_name="prompt")) == ["a"]


def test_json_in_either_layout_under_either_suffix(read):
    for text in (LINES, CLEAN["json"], json.dumps(ROWS), "\n".join(json.dumps(row, indent=1) for row in ROWS)):
        assert as_rows(read("json", text)) == as_rows(read("jsonl", text)) == ROWS
    assert as_rows(read("json", '["one", "two"]')) == [{"id": 1, "prompt": "one"}, {"id": 2, "prompt": "two"}]


def test_chats_and_chosen_columns(read):
    chat = [{"role": "user", "content": "Hi"}]
    [record] = read("jsonl", '\n{"messages": [{"role": "User", "content": "Hi"}]}')
    assert (record.messages, record.prompt, record.line) == (chat, None, 2)
    assert read("tsv", f"id\tmessages\n1\t{json.dumps(chat)}\n")[0].messages == chat
    assert prompts(read("jsonl", '{"prompt": "no", "Answer": "yes"}', column_name="answer")) == ["yes"]
    assert prompts(read("txt", "id\tprompt\n1\tyes\n", column_name="prompt")) == ["yes"]
    assert read("csv", 'prompt,end_strings\na,"[""x"", ""y""]"\n')[0].settings == {"end_strings": ["x", "y"]}


@pytest.mark.parametrize(("text", "expected"), [("a\nb\n", ["a", "b"]), ('{"prompt": "a"}\n', ["a"]), ('["a"]', ["a"])])
def test_standard_input(monkeypatch, text, expected):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode("utf-16"))))
    assert prompts(read_records("-")) == expected


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет, мир", "cp1251"), ("こんにちは", "shift_jis"), ("Straße", "cp1252"), ("Słowo mały", "cp1250")],
)
def test_code_pages_need_the_flag(read, text, encoding):
    data = f"{'x' * 70_000}\n{text}\n".encode(encoding)
    with pytest.raises(InputError, match=r"line 2: .*--encoding"):
        read("txt", data)
    assert prompts(read("txt", data, encoding=encoding))[1:] == [text]


def test_utf_16_without_a_mark_needs_the_flag_and_a_mark_outranks_it(read):
    for encoding in (None, "utf-16"):
        with pytest.raises(InputError, match=r"line 1: .*--encoding"):
            read("txt", "été\n".encode("utf-16-le"), encoding=encoding)
    assert prompts(read("txt", "été\n".encode("utf-16-le"), encoding="utf-16-le")) == ["été"]
    assert prompts(read("txt", "été\n".encode("utf-8-sig"), encoding="cp1252")) == ["été"]


@pytest.mark.parametrize(
    ("suffix", "data", "message"),
    [
        ("txt", "café\n".encode() + "café\n".encode("cp1252"), "line 2: .*--encoding"),
        ("txt", "one\ntwo\0\n", "line 2: .*zero byte"),
        ("txt", "id\tprompt\n1\ta\n", "table's header.*--column_name"),
        ("txt", "\n\n", "no prompts"),
        ("xlsx", "PK", "--dataset_name"),
        ("csv", "question,answer\nWhy?,Because.\n", "'question', 'answer'.*--column_name"),
        ("csv", "Hello\nHow are you?\n", "no header"),
        ("csv", "id,prompt\n1,a\n2,b, c\n", "line 3: it has 3 cells"),
        ("csv", 'id,prompt\n1,"a\nb"\n2,"open\n3,c\n', "line 4: its quotes"),
        ("csv", "prompt,Prompt\na,b\n", "line 1: .*twice"),
        ("csv", "id,prompt\n1,\n", "line 2: .*empty"),
        ("csv", "prompt;max_new_tokens\na;1.200\n", "line 2: .*two readings"),
        ("csv", "prompt,do_sample\na,maybe\n", "line 2: do_sample must be true or false"),
        ("jsonl", '{"prompt": "a"}\n{"prompt": \n"b"\n{"prompt": 4}\n', r"(?s)line 2: .*JSON.*line 4: .*text"),
        ("jsonl", '{"question": "a", "answer": "b"}', "line 1: .*--column_name"),
        ("jsonl", '{"question": null, "title": "a"}\n{"question": "b", "title": "c"}', "line 2: .*--column_name"),
        ("jsonl", '{"category": "writing", "turns": ["Compose a post."]}', "line 1: .*--column_name"),
        ("jsonl", '{"prompt": "a", "top_p": 7}', "line 1: top_p"),
        pytest.param("jsonl", json.dumps({"prompt": "a", "top_p": 10**400}), "line 1: top_p", id="huge"),
        ("jsonl", '{"prompt": "a", "id": [1]}', "line 1: its id"),
        ("jsonl", '{"messages": ["a"]}', "line 1: its messages"),
        ("jsonl", '{"prompt": "a", "messages": [{"role": "user", "content": "b"}]}', "both"),
        ("json", '[\n{"prompt": "a"},\n{"prompt":\n oops}\n]', "line 4: .*JSON"),
        ("json", '{"prompts": ["a"]}', "save that list alone"),
        ("json", '[\n"a",\n"b"', "line 3: .*JSON"),
        pytest.param("json", "[" * 100_000, "line 1: .*JSON", id="deep"),
    ],
)
def test_refusals_name_the_line_and_the_cause(read, suffix, data, message):
    with pytest.raises(InputError, match=message):
        read(suffix, data)


def test_the_limit_on_a_record(read):
    longest = "x" * MAX_RECORD_CHARACTERS
    assert prompts(read("txt", longest + "\n")) == [longest]
    half = longest[: len(longest) // 2]
    large = {"txt": f"a\n{longest}x", "json": f'[\n"{longest}x"]', "csv": f'prompt\n"{half}\n{half}"'}
    for suffix, text in large.items():
        with pytest.raises(InputError, match=r"line 2: .*4,000,000 characters"):
            read(suffix, text)


def test_guesses_and_unused_fields_get_a_notice(read, caplog):
    with caplog.at_level(logging.WARNING):
        read("csv", "Monday\nprompt,max_tokens\ncafé,5\n")
    assert all(part in caplog.text for part in ("on line 2", "'max_tokens'"))


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff"), max_size=20).map("x{}".format)


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(st.lists(TEXTS, min_size=1, max_size=4), st.sampled_from(",;\t"), st.sampled_from([None, 1]))
def test_any_text_survives(tmp_path_factory, texts, delimiter, indent):
    table, document = (tmp_path_factory.getbasetemp() / name for name in ("any.csv", "any.json"))
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(texts)])
    document.write_text(json.dumps([{"prompt": text} for text in texts], ensure_ascii=False, indent=indent), "utf-8")
    assert prompts(read_records(str(table))) == prompts(read_records(str(document))) == texts


def test_a_json_list_is_not_held_whole(tmp_path):
    path = tmp_path / "many.json"
    path.write_text(json.dumps([{"prompt": "x" * 4000}] * 1000, indent=1))
    tracemalloc.start()
    count = sum(1 for _ in read_records(str(path)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000
    assert peak < path.stat().st_size / 4


def test_reading_does_not_import_torch():
    code = "import sys, optimum_gen.cli.job_run, optimum_gen.evaluation; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
