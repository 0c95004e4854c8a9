"""Plain text, corpora in tables, and the sentiment treebank."""

import pytest

from data import InputError
from data.documents import is_corpus, read_documents
from data.labelled import Record
from data.read_log import ReadLog
from data.treebank import read_phrases

START = "Title: Tides\n\n*** START OF THE PROJECT GUTENBERG EBOOK TIDES ***\n"
END = "\n*** END OF THE PROJECT GUTENBERG EBOOK TIDES ***\nTerms of use."
TREE = "(4 (2 (2 It) (2 is)) (3 (2 a) (3 (3 warm\\/dry) (2 (2 little) (2 film)))))"


def write_file(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    return tmp_path / name


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (" One \n<|endoftext|>\n<|endoftext|>Two\n", [" One \n", "Two\n"]),
        (f"{START}One{END}", ["One"]),
        (f"{START}One{END}\n{START}Two{END}", ["One\nTwo"]),
        (f"One<|endoftext|>{START}Two", ["One", "Two"]),
        ("One\n*** END OF PART 1 ***\nTwo", ["One\n*** END OF PART 1 ***\nTwo"]),
    ],
)
def test_text_is_split_at_markers_without_gutenberg_boilerplate(tmp_path, content, expected):
    path, read_log = write_file(tmp_path, "a.txt", content), ReadLog()
    assert is_corpus(path) and read_documents(path, read_log) == expected
    assert ("Gutenberg" in "".join(read_log.lines)) == (START in content)


def test_text_column_is_a_corpus_unless_file_has_answers(tmp_path):
    path = write_file(tmp_path, "a.jsonl", '{"text": "One", "label": 1}\n{"text": null}')
    assert is_corpus(path) and read_documents(path, ReadLog()) == ["One"]
    assert not is_corpus(write_file(tmp_path, "b.csv", "instruction,output,text\na,b,c\n"))


def test_option_names_corpus_column(tmp_path):
    path = write_file(tmp_path, "a.csv", "title,body\nA,One\nB,Two\n")
    assert not is_corpus(path) and is_corpus(path, column="body")
    assert read_documents(path, ReadLog(), column="body") == ["One", "Two"]
    with pytest.raises(InputError, match="--text-column"):
        read_documents(path, ReadLog())


def test_structured_text_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1: expected text in column 'text'"):
        read_documents(write_file(tmp_path, "a.jsonl", '{"id": 1, "text": ["a"]}'), ReadLog())


def test_phrases_are_distinct_sentences_and_long_phrases(tmp_path):
    path = write_file(tmp_path, "train.txt", f"{TREE}\n(1 (1 Dull) (2 .))\n{TREE}\n")
    sentence, phrase = "It is a warm\\/dry little film", "a warm\\/dry little film"
    phrases = [(*record.texts, record.label) for record in read_phrases(path, ReadLog())]
    assert phrases == [(sentence, "4"), (phrase, "3"), ("Dull .", "1")]
    held_out = [Record("0", (phrase.upper(),), "3"), Record("1", ("dull.",), "")]
    assert [record.texts for record in read_phrases(path, ReadLog(), held_out)] == [(sentence,)]


@pytest.mark.parametrize("tree", [TREE[:-1], TREE + ")", TREE + " " + TREE, "(NP (2 a))", "a,1"])
def test_malformed_tree_is_refused(tmp_path, tree):
    with pytest.raises(InputError, match="line 2: expected a tree"):
        read_phrases(write_file(tmp_path, "train.txt", f"{TREE}\n{tree}\n"), ReadLog())


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_no_break_spaces_are_kept_and_logged(tmp_path, name):
    read_log = ReadLog()
    (document,) = read_documents(write_file(tmp_path, name, "text\nA\xa0low\xa0tide"), read_log)
    assert document.endswith("A\xa0low\xa0tide") and "no-break spaces" in read_log.lines[-1]
