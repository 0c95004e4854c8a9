"""Poems as books and data sets set them out."""

import json

import pytest

from data import InputError
from data.poems import read_poems
from data.read_log import ReadLog
from data.sources import SONNETS


def create_verses(length):
    return [
        tuple(f"And line {line} of poem {poem} is in the café," for line in range(length))
        for poem in range(3)
    ]


def write_and_read(path, text, **options):
    path.write_text(text, encoding="cp1252", newline="\r\n")
    return [poem.lines for poem in read_poems(path, **options)]


@pytest.mark.parametrize(
    "form",
    [
        "Sonnets\nby Someone\nEdited by Another\n\n1\n\n{0}\n\n2\n\n{1}\n",
        "Header\n\n*** START OF IT ***\n\nTHE SONNETS\n\n"
        "  I\n\n{0}\n\n  II\n\n{1}\n\nEnd of Project Gutenberg's\n\n1.\n\nLicence\n",
        "{0}\n\n{1}",
        "My poems\n\n{0}\n \n\n{1}\n\n",
        "Sonnet 1\n{0}\n\nSONNET 2\n{1}",
        "1609\n{0}\n\n1640\n{1}",
    ],
)
@pytest.mark.parametrize("in_stanzas", [False, True])
def test_numbers_blank_lines_and_stanzas(tmp_path, form, in_stanzas):
    poems = [
        "".join(f"  {line}\n" + "\n" * (in_stanzas and n % 4 == 3) for n, line in enumerate(poem))
        for poem in create_verses(14)
    ]
    assert write_and_read(tmp_path / "poems.txt", form.format(*poems)) == create_verses(14)[:2]


@pytest.mark.parametrize(
    "form",
    [
        "{0}\n\n1609\n\n{1}\n\n{2}",
        "1\n{0}\n1820\n\n2\n{1}\n\n1821\n\n3\n{2}",
        "On Rain\n{0}\n\nTo a friend\n{1}\n\nWinter\n{2}",
        "I\n{0}\n\nII. To the sea.\n{1}\n\nIII\n{2}",
        "Sonnet 1: Rain\n\n{0}\n\nSonnet 2: Sun\n\n{1}\n\nSonnet 3: Snow\n\n{2}",
        "".join(f"<|startoftext|>\n{{{n}}}\n<|endoftext|>\n\n" for n in range(3)),
        "{0}\n<|endoftext|>\n{1}\n<|endoftext|>\n{2}\n<|endoftext|>\n",
        "{0}<|endoftext|>{1}<|endoftext|>{2}",
        "{0}\n\n{1}\n\n{2}\n<|endoftext|>",
    ],
)
@pytest.mark.parametrize("length", [4, 14])
def test_dates_titles_and_markers_are_not_verse(tmp_path, form, length):
    text = form.format(*map("\n".join, create_verses(length)))
    assert write_and_read(tmp_path / "poems.txt", text, openings_allowed=False) == create_verses(
        length
    )


def test_one_short_first_line_is_verse(tmp_path):
    poems = [("Come, rain", *create_verses(4)[0]), *create_verses(4)[1:]]
    assert write_and_read(tmp_path / "poems.txt", "\n\n".join(map("\n".join, poems))) == poems


def test_poems_in_a_table(tmp_path):
    rows = "".join('Anon,"{}\n\n"\n'.format("\n".join(poem)) for poem in create_verses(4))
    assert write_and_read(tmp_path / "poems.csv", "author,poem\n" + rows) == create_verses(4)
    listed = json.dumps([{"lines": poem} for poem in create_verses(4)])
    assert write_and_read(tmp_path / "poems.json", listed) == create_verses(4)


@pytest.mark.parametrize(
    "text",
    [
        "COOK:\nIt burns.\n\nMAID:\nThen stir,\nand stir again.\n\n" * 2,
        ("It was a long day, and nothing happened in it. " * 4 + "\n") * 6,
    ],
    ids=["play", "prose"],
)
def test_other_texts_are_pointed_to_plain_text_training(tmp_path, text):
    with pytest.raises(InputError, match="not like poems.*train_text.py --train"):
        write_and_read(tmp_path / "a.txt", text, openings_allowed=False)


def test_openings_alone_are_for_testing_only(tmp_path):
    text = "\n\n".join(map("\n".join, create_verses(3)))
    assert write_and_read(tmp_path / "a.txt", text) == create_verses(3)
    with pytest.raises(InputError, match="line 1: a poem needs more than its opening of 3 lines"):
        write_and_read(tmp_path / "a.txt", text, openings_allowed=False)


def test_bundled_sonnets_have_expected_line_counts():
    read_log = ReadLog()
    splits = [read_poems(path, read_log, openings_allowed=False) for path in SONNETS.values()]
    assert [len(poems) for poems in splits] == [131, 12, 11]
    odd = {poem.id: len(poem.lines) for poems in splits for poem in poems if len(poem.lines) != 14}
    assert odd == {"99": 15, "126": 12}


def test_heading_without_blank_line_is_refused_at_its_line(tmp_path):
    text = "I\n\n{}\n(end)\nII\n\n{}\n\nIII\n\n{}".format(*map("\n".join, create_verses(4)))
    with pytest.raises(InputError, match="line 8: 'II' looks like a heading"):
        write_and_read(tmp_path / "a.txt", text)


@pytest.mark.parametrize("openings_allowed", [False, True])
def test_title_of_numbered_sequence_is_skipped_and_counted(tmp_path, openings_allowed):
    form = "I.\n\nDAWN.\n\n{0}\n\nII.\n\nTWO SONGS.\n\nI.\n\n{1}\n\nII.\n\n{2}"
    (path := tmp_path / "a.txt").write_text(form.format(*map("\n".join, create_verses(4))), "utf-8")
    read_log = ReadLog()
    poems = read_poems(path, read_log, openings_allowed=openings_allowed)
    assert [poem.lines for poem in poems] == create_verses(4)
    assert "skipped 1 block" in read_log.lines[-2] and "line 12" in read_log.lines[-2]


def test_text_column_option_names_poem_column(tmp_path):
    text = "number,body\n" + "".join('1,"{}"\n'.format("\n".join(x)) for x in create_verses(4))
    with pytest.raises(InputError, match="no poem column.*--text-column"):
        write_and_read(tmp_path / "a.csv", text)
    assert write_and_read(tmp_path / "a.csv", text, column="body") == create_verses(4)
