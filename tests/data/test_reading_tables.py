"""Files as people really save them: encodings, separators, archives and JSON."""

import csv
import gzip
import io
import json
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from data import InputError, files
from data.cleaning import clean_review
from data.files import read_text
from data.labelled import LABEL_NAMES, TEXT_NAMES, read_held_out
from data.read_log import ReadLog
from data.tables import Column, is_table

TEXT = {"text": Column.from_option(TEXT_NAMES, None, "--text-column")}
LABEL = Column.from_option(LABEL_NAMES, None, "--label-column")
ROWS = [("A bright film", "1"), ("A dull film", "0")]
CSV = "text,label\nA bright film,1\nA dull film,0\n"
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def read_reviews(path, content, encoding=None):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    records = read_held_out(path, TEXT, LABEL, None, None, ReadLog(), encoding)
    return [(*record.texts, record.label) for record in records if any(record.texts)]


def create_zip(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def create_workbook(rows):
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Reviews")
    for row in rows:
        sheet.append(row)
    book.save(content)
    return content.getvalue()


texts = st.one_of(
    st.sampled_from(["NA", "null", "1984", "=1+1", '"Quoted" start', "label"]),
    st.text("abc xyz,;|\t\n\"'\\é’€", min_size=1, max_size=30).map(str.strip).filter(bool),
)
rows = st.lists(st.tuples(texts, st.sampled_from(["0", "1.0", "Positive"])), min_size=1, max_size=6)


@seeded
@given(
    rows,
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([("sentence", "sentiment"), ("Text", "LABEL"), (" Review ", "class")]),
    st.booleans(),
)
def test_a_resaved_table_reads_the_same(
    tmp_path_factory, rows, separator, encoding, ending, quoting, header, has_title
):
    # In a TSV, these cannot be told from two rows with stray quotation marks.
    assume(separator != "\t" or not any("\t" in text and "\n" in text for text, _ in rows))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    title, gap = ([["Film reviews, 2026", ""], []], [["", ""], []]) if has_title else ([], [])
    writer.writerows([*title, header, *gap, *rows, *gap])
    path = tmp_path_factory.getbasetemp() / "saved.csv"
    # Random symbols do not look like text, so their encoding has to be given.
    assert read_reviews(path, text.getvalue().encode(encoding), encoding) == rows


@seeded
@given(rows)
def test_json_json_lines_and_parquet_read_the_same(tmp_path_factory, rows):
    directory = tmp_path_factory.getbasetemp()
    objects = [{"Text": text, "label": label} for text, label in rows]
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), parquet)
    assert (
        read_reviews(directory / "a.json", json.dumps(objects, indent=1, ensure_ascii=False))
        == rows
    )
    assert read_reviews(directory / "a.jsonl", "\r\n\r\n".join(map(json.dumps, objects))) == rows
    assert read_reviews(directory / "a.parquet", parquet.getvalue()) == rows


@pytest.mark.parametrize(
    "table_object",
    [
        {"text": {"0": "A bright film", "1": "A dull film"}, "label": {"0": 1, "1": 0}},
        {"text": ["A bright film", "A dull film"], "label": [1, 0]},
        {"columns": ["text", "label"], "index": [0, 1], "data": ROWS},
        {str(n): {"text": text, "label": label} for n, (text, label) in enumerate(ROWS)},
        {"version": "1", "data": [{"text": text, "label": label} for text, label in ROWS]},
    ],
)
def test_a_table_saved_as_one_json_object(tmp_path, table_object):
    assert read_reviews(tmp_path / "a.json", json.dumps(table_object)) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv.gz", gzip.compress(CSV.encode())),
        ("a.zip", create_zip({"directory/a.csv": CSV, "__MACOSX/directory/._a.csv": "x"})),
        (
            "a.xlsx",
            create_workbook([["Films"], [], ["Review", "Label"], ["A bright film", 1], ROWS[1]]),
        ),
    ],
    ids=["gz", "zip", "xlsx"],
)
def test_archives_and_workbooks_open(tmp_path, name, content):
    assert read_reviews(tmp_path / name, content) == ROWS
    assert is_table(tmp_path / name)


def test_plain_text_is_no_table_but_json_is_under_any_name(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(CSV.encode()))
    (tmp_path / "b.txt").write_text('{"prompt": "Hello"}', encoding="utf-16")
    assert not is_table(tmp_path / "a.txt.gz") and is_table(tmp_path / "b.txt")


@pytest.mark.parametrize("second", ["plain", 'closed here"', '"opened again'])
def test_unclosed_quote_in_tsv_merges_no_rows(tmp_path, second):
    content = f'sentence\tlabel\n"unclosed\t0\n{second}\t1\nlast\t0\n'
    assert read_reviews(tmp_path / "a.tsv", content) == [
        ('"unclosed', "0"),
        (second, "1"),
        ("last", "0"),
    ]


def test_a_quoted_text_may_have_several_lines(tmp_path):
    assert read_reviews(tmp_path / "a.tsv", 'text\tlabel\n"a\nb\nc"\t1\n') == [("a\nb\nc", "1")]
    code = "if a:\n\tb\n\tc"
    assert read_reviews(tmp_path / "a.tsv", f'label\ttext\n1\t"{code}\nd"\n') == [
        (f"{code}\nd", "1")
    ]
    assert read_reviews(tmp_path / "a.csv", 'text\n"a\nb\nc"\n') == [("a\nb\nc", "")]


def test_course_files_with_index_column(tmp_path):
    train = '\tid\tsentence\tsentiment\n0\tab\t" He said ""go"" ."\t3\n'
    assert read_reviews(tmp_path / "train.csv", train) == [('He said "go" .', "3")]
    test = "0\t\tid\tsentence\n1\t0.0\tcd\t Fine .\n"
    assert read_reviews(tmp_path / "test.csv", test) == [("Fine .", "")]


def test_without_known_names_the_suffix_tells_padding_from_punctuation(tmp_path):
    assert read_reviews(tmp_path / "a.csv", "no, body\n1, A fine film\n") == [("A fine film", "")]
    assert read_reviews(tmp_path / "a.txt", "Well, a fine film\n") == [("Well, a fine film", "")]


def test_padding_after_a_separator_is_dropped(tmp_path):
    content = 'id, text, label\n1, "fine, really", 1\n'
    assert read_reviews(tmp_path / "a.csv", content) == [("fine, really", "1")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Очень хороший чайник", "cp1251"),
        ("这个水壶很好用", "gbk"),
        ("良い映画でした", "shift_jis"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, text, encoding):
    content = "text,label\n" + f"{text},1\n" * 20
    with pytest.raises(InputError, match="line 2.*--encoding"):
        read_reviews(tmp_path / "a.csv", content.encode(encoding))
    assert (
        read_reviews(tmp_path / "a.csv", content.encode(encoding), encoding) == [(text, "1")] * 20
    )
    assert read_reviews(tmp_path / "b.csv", content) == [(text, "1")] * 20


def test_a_stray_byte_does_not_garble_the_other_rows(tmp_path):
    content = ("text,label\n" + "It’s the café’s – really,1\n" * 9).encode() + b"na\xefve,0\n"
    with pytest.raises(InputError, match="line 11: the byte 0xef"):
        read_reviews(tmp_path / "a.csv", content)


def test_stray_byte_is_refused_in_a_file_with_one_utf8_character(tmp_path):
    lines = "What is the best way to learn to cook at home?\n" * 40 + "A small café by the sea.\n"
    (path := tmp_path / "a.txt").write_bytes(lines.encode() + b"It was a na\xefve idea.\n")
    with pytest.raises(InputError, match="line 42: the byte 0xef"):
        read_text(path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("★★☆ ♥→©® ±±± ¤¤ ░▒▓", "utf-8"), ("★★☆ ♥→©®", "utf-16"), ("The café’s fine", "cp1252")],
)
def test_unicode_and_cp1252_need_no_option(tmp_path, text, encoding):
    (path := tmp_path / "a.txt").write_text(text, encoding=encoding)
    assert read_text(path) == text


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(InputError, match=f"--encoding {encoding}: no such"):
        read_reviews(tmp_path / "a.csv", CSV, encoding)


BAD_FILES = [
    ("a.csv", b"", "is empty"),
    ("a.csv", b"PK\x03\x04\x00\x00\x08\x00\xff", "not a text file"),
    ("a.csv", "text,label\n", "no rows"),
    ("a.json", "[]", "no rows"),
    ("a.csv", "body,label\nx,1\n", "no text column.*--text-column"),
    ("a.csv", "text,Text,label\na,b,1\n", "two columns"),
    ("a.csv", "text,label\nfine,1\nwell, maybe,0\n", "line 3: 3 cells"),
    ("a.csv", 'text,label\nfine,1\n"open,0\nnext,1\n', "line 3: a quotation mark"),
    ("a.tsv", 'text\tlabel\n"Top\t1\nfine\t1\nshort\n9"\t0\n', "line 2: .* joins 4 lines"),
    ("a.tsv", 'text\n"Top\nfine\n9"\nlast\n', "line 2: .* joins 3 lines"),
    ("a.csv", "text,label\n" + "x" * 1_000_001 + ",1\n", "line 2: over 1,000,000"),
    ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "line 2: not valid JSON"),
    ("a.json", "[1, 2]", "expected an object"),
    ("a.parquet", "text,label", "not a readable Parquet"),
    ("a.xlsx", CSV, "not a readable workbook"),
    ("a.xlsx", create_zip({"a.csv": CSV}), "not a readable workbook"),
    ("a.csv.gz", gzip.compress(CSV.encode())[:-9], "cannot be unpacked"),
    ("a.zip", CSV, "cannot be unpacked"),
    ("a.zip", create_zip({"train.csv": CSV, "dev.csv": CSV}), "holds 2 files"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_bad_files_are_explained(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_reviews(tmp_path / name, content)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 2 GiB"):
        read_text(tmp_path / "huge.csv")


@pytest.mark.parametrize("name", ["a.csv.gz", "a.zip", "a.xlsx"])
def test_the_size_limit_holds_for_unpacked_content(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10_000)
    large = CSV * 1000
    content = gzip.compress(large.encode()) if name.endswith("gz") else create_zip({"a.csv": large})
    assert len(content) < 10_000
    with pytest.raises(InputError, match="larger than the limit"):
        read_reviews(tmp_path / name, content)


def test_cleaning_undoes_pre_tokenisation_and_leaves_prose():
    messy = "It 's `` fine '' -LRB- I do n't care -RRB- , he\\/she said .<br /><br />Low - key !"
    prose = "It's \"fine\" (I don't care), he/she said. Low-key!"
    assert clean_review(messy) == clean_review(prose) == prose


def test_formatted_empty_cells_do_not_count_as_rows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["text", "label"])
    book.active.append(["An outdated row", 1])
    book.active["C900"].number_format = "0.00"
    sheet = book.create_sheet("Reviews")
    for row in [("text", "label"), *ROWS]:
        sheet.append(row)
    sheet["Z100000"].number_format = "0.00"
    book.save(tmp_path / "a.xlsx")
    records = read_held_out(tmp_path / "a.xlsx", TEXT, LABEL, None, None, ReadLog())
    assert [(*record.texts, record.label) for record in records] == ROWS


def test_code_fence_around_table_is_ignored(tmp_path):
    assert read_reviews(tmp_path / "a.csv", f"```csv\n{CSV}```\n") == ROWS


def test_explicit_encoding_is_used_for_valid_utf8(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("Рё".encode("cp1251"))  # also the UTF-8 of и
    assert read_text(path, "cp1251") == "Рё"


@pytest.mark.parametrize("ending", [b"\xa3 5\n", "’".encode()[:2]])
def test_damaged_utf8_text_is_refused_with_line(tmp_path, ending):
    (path := tmp_path / "a.txt").write_bytes(
        "The miller’s wheel won’t turn,\n".encode() * 30 + ending
    )
    with pytest.raises(InputError, match="line 31: the byte"):
        read_text(path)
