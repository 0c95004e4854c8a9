"""Which columns are read, and which labels become classes."""

import json
from dataclasses import asdict

import pytest

from data import InputError
from data.labelled import (
    FIRST_NAMES,
    LABEL_NAMES,
    SECOND_NAMES,
    TEXT_NAMES,
    Layout,
    read_held_out,
    read_training,
)
from data.labels import Labels
from data.sources import BUNDLED
from data.tables import Column

TEXTS = [f"Parcel {n} came {'early' if n % 2 else 'late'}" for n in range(12)]
BINARY_LABELS = ["0", "1"] * 6


def get_text_columns(named=None):
    return {"text": Column.from_option(TEXT_NAMES, named, "--text-column")}


def get_pair_columns(first=None, second=None):
    return {
        "first": Column.from_option(FIRST_NAMES, first, "--text-columns"),
        "second": Column.from_option(SECOND_NAMES, second, "--text-columns"),
    }


def get_label_column(named=None):
    return Column.from_option(LABEL_NAMES, named, "--label-column")


def format_table(header, row, labels=BINARY_LABELS):
    """`row` may use {n}, {text}, {label} and {other}, a second column of classes."""
    rows = [
        row.format(
            n=n,
            text=f"Parcel {n} came {'early' if n % 2 else 'late'}",
            label=label,
            other="xyz"[n % 3],
        )
        for n, label in enumerate(labels)
    ]
    return "\n".join([header, *rows] if header else rows) + "\n"


@pytest.fixture
def train(tmp_path, read_log):
    def read(content, texts=None, label=None):
        (path := tmp_path / "train.txt").write_text(content, encoding="utf-8")
        return read_training(
            path, texts or get_text_columns(), label or get_label_column(), read_log
        )

    return read


@pytest.fixture
def held_out(tmp_path, read_log):
    def read(content, layout=None, labels=None, texts=None, label=None):
        (path := tmp_path / "test.csv").write_text(content, encoding="utf-8")
        known = Labels.from_spellings(labels) if labels else None
        columns = texts or get_text_columns(), label or get_label_column()
        records = read_held_out(path, *columns, layout, known, read_log)
        return [(record.id, *record.texts, record.label) for record in records]

    return read


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("post_id,shop_mood,shop_mood_confidence,text", "{n},{label},0.8,{text}"),
        ("Score,Summary,Text", "{label},In brief,{text}"),
        ("v1,v2,,,", "{label},{text},,,"),
        ("Deliveries,\n\nbody,liked", "{text},{label}"),
        ("0,1", "{label},{text}"),
        ("text,class,class_name", "{text},{label},kind {label}"),
        ("text,rating,label", "{text},{other},{label}"),
        ("", "{label}\t{text}"),
        ("", '"{text}";{label}'),
        ("", "__label__{label}\t{text}"),
        ("", "__label__{label} {text}"),
    ],
)
def test_plain_columns_need_no_header_or_known_name(train, read_log, header, row):
    records, _ = train(format_table(header, row))
    assert [(*row.texts, row.label) for row in records] == list(
        zip(TEXTS, BINARY_LABELS, strict=True)
    )


def test_column_numbers_do_not_match_cell_values(train):
    content = format_table("", "{label}\t4\t5\tIs {n} here?\t{text}")
    assert len(train(content, get_pair_columns("4", "5"), get_label_column("1"))[0]) == 12


def test_a_label_that_is_also_a_column_name_makes_no_header(train):
    content = format_table("", "{text}\tIs {n} here?\t{label}", ["duplicate", "different"] * 6)
    assert len(train(content, get_pair_columns())[0]) == 12


@pytest.mark.parametrize("header", ["review,class,rating", "review,category,score", "text,a,b"])
def test_two_possible_labels_are_shown_and_one_can_be_chosen(train, header):
    content = format_table(header, "{text},{other},{label}")
    _, first, second = header.split(",")
    with pytest.raises(InputError, match=rf"'{first}' \(x, y, z\) or .*'{second}' \(0, 1\)"):
        train(content)
    for named in (second, "3"):
        assert [
            row.label for row in train(content, label=get_label_column(named))[0]
        ] == BINARY_LABELS


def test_read_log_shows_columns_and_first_row(train, read_log):
    train(format_table("review,long_review,label", "Fine,{text},{label}"))
    assert "text from column 'review'" in read_log.lines[0]
    assert "not read: 'long_review'" in read_log.lines[0]
    assert "Line 2 reads 'Fine', '0'" in read_log.lines[1]


@pytest.mark.parametrize(
    ("row", "usual", "numbered"),
    [
        ('"{label}","Title","{text}"', get_text_columns(), get_text_columns("3")),
        (
            "{label}\t10{n}\t20{n}\tIs {n} here?\t{text}",
            get_pair_columns(),
            get_pair_columns("4", "5"),
        ),
    ],
)
def test_further_columns_without_a_header_need_numbers(train, row, usual, numbered):
    with pytest.raises(InputError, match="header row is missing.*'Parcel 0 came late'.*number"):
        train(format_table("", row), usual)
    records, _ = train(format_table("", row), numbered, get_label_column("1"))
    assert [(row.texts[-1], row.label) for row in records] == list(
        zip(TEXTS, BINARY_LABELS, strict=True)
    )


@pytest.mark.parametrize("row", ["{text}, I think .@{label}", "({label} (2 Parcel) (2 {n}))"])
def test_one_column_is_refused_with_advice_that_works(train, row):
    with pytest.raises(InputError, match="line 1: only one column.*separate columns"):
        train(format_table("", row))


@pytest.mark.parametrize(
    "column", [Column(["body"], required=True), get_text_columns("body")["text"]]
)
def test_explicit_column_is_never_inferred(train, column):
    with pytest.raises(InputError, match="no text column 'body'"):
        train(format_table("text,label", "{text},{label}"), {"text": column})


@pytest.mark.parametrize(
    ("labels", "classes", "skipped"),
    [
        (["NA", "1", "2", "3"] * 10, ("1", "2", "3"), "10 rows"),
        (["yes", "no", "maybe"] * 4 + ["-"], ("maybe", "no", "yes"), "1 row"),
        (["0", "1", "2"] * 4 + ["-1"], ("0", "1", "2"), "1 row"),
        (["no", "yes", "None"] * 4, ("no", "yes"), "4 rows"),
        (["0", "1", "", "NaN", "n/a", "#DIV/0!"], ("0", "1"), "4 rows"),
        (["0", "1"] * 6 + ["-1"], ("-1", "0", "1"), ""),
        (["-1", "0", "1", "2"] * 3, ("-1", "0", "1", "2"), ""),
        (["none", "mild", "severe"] * 4, ("mild", "none", "severe"), ""),
        (["+", "-"] * 4, ("+", "-"), ""),
        (["0.5", "1", "1.5"] * 4, ("0.5", "1", "1.5"), ""),
        (["active"] * 9 + ["inactive"], ("active", "inactive"), ""),
        (["type a"] * 9 + ["type b"], ("type a", "type b"), ""),
        (["['a']", "['b']"] * 4, ("a", "b"), ""),
    ],
)
def test_missing_labels_are_skipped_and_others_become_classes(
    train, read_log, labels, classes, skipped
):
    records, _ = train(format_table("text\tgold_label", "{text}\t{label}", labels))
    assert Labels.from_spellings(record.label for record in records).names == classes
    assert (f"skipped {skipped}" in " ".join(read_log.lines)) == bool(skipped)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["negative", "positive"] * 3 + ["negative", "postive", "positive"], "line 9.*'positive'"),
        (['["cost"]', '["cost", "size"]'] * 3, "line 3: several labels"),
        (["cost", "size", "cost|size"] * 3, "line 4: several labels"),
        ([f"{n * 0.3:.3f}" for n in range(12)], "scores, not classes"),
        (["1", "2"] * 5 + ["two"], "line 12: the label 'two' is not a number"),
        ([f"name{n}" for n in range(30)], "30 different labels"),
        (["1", "1.0"], "at least two classes"),
    ],
)
def test_invalid_labels_are_refused(train, labels, message):
    with pytest.raises(InputError, match=message):
        train(format_table("text\tlabel", "{text}\t{label}", labels))


def test_scores_under_any_name_and_totals_are_refused(train):
    with pytest.raises(InputError, match="scores, not classes"):
        train(format_table("text,score", "{text},{n}.25"))
    with pytest.raises(InputError, match="line 14.*totals"):
        train(format_table("text,label", "{text},{label}") + "Total,6\n")


def test_label_is_inferred_in_large_sorted_file(train):
    content = format_table("body,kind", "{text},{label}", ["ham"] * 2500 + ["spam"] * 500)
    assert train(content)[1].names == ("body", "kind")


def test_ids_ties_and_groups(train):
    content = "id,text,label,tie,batch_id\nr7,NA,0,true,4\nr8,1984,1,,4\nr9,,1,,5\n"
    assert train(content)[0] == [
        ("r7", ("NA",), "0", 2, True, "4"),
        ("r8", ("1984",), "1", 3, False, "4"),
    ]


@pytest.mark.parametrize("other", ["rating", "category"])
def test_held_out_file_uses_only_training_label_column(train, held_out, other):
    _, layout = train(format_table("text,label,rating", "{text},{label},{other}"))
    assert held_out(f"text,{other}\nnice,1\n", layout, BINARY_LABELS) == [("0", "nice", "")]
    assert held_out("review,sentiment\nnice,1\n", layout, BINARY_LABELS) == [("0", "nice", "1")]


def test_a_saved_layout_finds_the_training_columns_again(train, held_out, read_log):
    _, layout = train(format_table("review,rating", "{text},{label}"))
    saved = Layout(**json.loads(json.dumps(asdict(layout))))
    assert saved == layout
    content = "label,text,rating,review\n0,title,1,body\n"
    assert held_out(content, saved) == [("0", "body", "1")]
    named = {"texts": get_text_columns("text"), "label": get_label_column("1")}
    assert held_out(content, saved, **named) == [("0", "title", "0")]


@pytest.mark.parametrize("header", ["", "stars,title,body"])
def test_column_numbers_hold_in_a_test_file_without_the_label(train, held_out, header):
    named = {"texts": get_text_columns("3"), "label": get_label_column("1")}
    _, layout = train(format_table(header, "{label},Short,{text}"), **named)
    test = ("title,body\n" if header else "") + "Good,Nice\nBad,Awful\n"
    assert held_out(test, layout, BINARY_LABELS, **named) == [("0", "Nice", ""), ("1", "Awful", "")]


@pytest.mark.parametrize(
    "content", ['text\nup\n""\ndown\n', "text\nup\n\ndown\n\n", "text,x\nup,\n,\n\ndown,"]
)
def test_empty_row_keeps_its_index(held_out, content):
    assert held_out(content) == [("0", "up", ""), ("1", "", ""), ("2", "down", "")]


def test_withheld_and_unseen_labels(held_out):
    def read_labels(*labels, known=BINARY_LABELS):
        return [
            row[-1]
            for row in held_out(format_table("text,label", "{text},{label}", labels), None, known)
        ]

    assert read_labels("1", "NA", "-1") == ["1", "", ""]
    assert read_labels("-1", "-1", known=["-1", "1"]) == ["", ""]
    assert read_labels("-1", "1", known=["-1", "1"]) == ["-1", "1"]
    with pytest.raises(InputError, match="line 3: the label '2' is not among"):
        read_labels("1", "2")


def test_labels_are_ignored_without_label_column(tmp_path, read_log):
    (path := tmp_path / "a.jsonl").write_text('{"text": 1984, "label": [1, 2]}', encoding="utf-8")
    (record,) = read_held_out(path, get_text_columns(), None, None, None, read_log)
    assert record[:3] == ("0", ("1984",), "")


def test_demo_files_have_expected_row_counts(read_log):
    for task, texts, count in [
        ("sentiment", get_text_columns(), 45),
        ("paraphrase", get_pair_columns(), 40),
    ]:
        path = BUNDLED / f"demo-{task}-train.tsv"
        assert len(read_training(path, texts, get_label_column(), read_log)[0]) == count


@pytest.mark.parametrize(
    ("spellings", "names", "ordered"),
    [
        (["10", "2.0", "2.0", "2", "-1"], ("-1", "2.0", "10"), True),
        (
            ["Positive", "neutral", "NEGATIVE", "Positive", "positive"],
            ("NEGATIVE", "neutral", "Positive"),
            True,
        ),
        (["duplicate", "not_duplicate"], ("not_duplicate", "duplicate"), True),
        (["joy", "anger", "fear"], ("anger", "fear", "joy"), False),
        (["café", "Cafe\u0301.", "ｃａｆé"], ("café",), False),
    ],
)
def test_labels_keep_their_spelling_and_only_a_known_order(spellings, names, ordered):
    assert Labels.from_spellings(spellings) == Labels(names, ordered)


def test_labels_with_trailing_zeros_are_distinct(train):
    sections = [f"1.{number}" for number in range(1, 13)]
    records, _ = train(format_table("text,label", "{text},{label}", sections * 2))
    labels = Labels.from_spellings(record.label for record in records)
    assert sorted(labels.names) == sorted(sections) and not labels.ordered
    assert Labels.from_spellings(["1", "1.00", "1.000e+00", "0,5", "0.5"]) == Labels(
        ("0,5", "1"), True
    )


def test_invalid_labels_of_test_file_are_counted_and_not_scored(tmp_path, read_log):
    content = 'text,label,tie\nGood,1,maybe\nOdd,7,\nBoth,"[0, 1]",\nBad,0,\n'
    (path := tmp_path / "test.csv").write_text(content, encoding="utf-8")
    columns = get_text_columns(), get_label_column()
    labels = Labels.from_spellings("01")
    records = read_held_out(path, *columns, None, labels, read_log, skip_invalid_rows=True)
    assert [record.label for record in records] == ["1", "", "", "0"]
    assert "line 3: the label '7'" in read_log.lines[-2] and "2 rows" in read_log.lines[-1]


def test_list_of_tokens_is_refused_as_text(train):
    with pytest.raises(InputError, match="line 1: expected text in column 'text'"):
        train('{"text": ["A", "film"], "label": 1}\n{"text": "Dull", "label": 0}')
