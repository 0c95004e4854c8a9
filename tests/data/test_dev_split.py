"""The automatic dev split."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data import InputError
from data.labelled import Record, get_split_keys, get_text_key
from data.read_log import ReadLog
from data.sampling import log_overlap, sample_subset, split_off_dev


def split_records(records, read_log=None):
    return split_off_dev(
        records, Path("a.csv"), read_log or ReadLog(), get_split_keys, lambda row: row.label
    )


def collect_keys(records):
    return {key for record in records for key in get_split_keys(record)}


@pytest.mark.parametrize("count", [4, 19, 200])
def test_split_equals_random_sample_without_duplicates(count):
    records, read_log = (
        [Record(str(n), (f"text {n}",), str(n % 2)) for n in range(count)],
        ReadLog(),
    )
    assert split_records(records, read_log) == sample_subset(records, max(1, count // 10), seed=0)
    assert len(read_log.lines) == 1


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 40), st.sampled_from("aaabbbc"), st.sampled_from(["", "", "g", "h"])
        )
    )
)
def test_split_keeps_duplicates_and_groups_together_and_trains_every_class(rows):
    rows += [(100, "a", ""), (101, "a", "")]  # so that some split is possible
    records = [
        Record(str(n), (f"text {text}",), label, group=group)
        for n, (text, label, group) in enumerate(rows)
    ]
    read_log = ReadLog()
    dev, rest = split_records(records, read_log)
    assert dev and sorted(dev + rest) == sorted(records)
    assert not collect_keys(dev) & collect_keys(rest)
    assert {row.label for row in rest} == {row.label for row in records}
    assert ("stay together" in read_log.lines[0]) == (
        dev != sample_subset(records, max(1, len(rows) // 10), seed=0)[0]
    )


@pytest.mark.parametrize("rare", range(12))
def test_a_class_of_one_row_stays_in_training(rare):
    records = [Record(str(n), (f"text {n}",), "rare" if n == rare else "usual") for n in range(12)]
    assert records[rare] in split_records(records)[1]


@pytest.mark.parametrize("rows", [[("a", "0")], [("a", "0"), ("b", "1")], [("a", "0")] * 9])
def test_impossible_split_asks_for_dev_file(rows):
    with pytest.raises(InputError, match="add --dev"):
        split_records([Record("", (text,), label) for text, label in rows])


def test_overlap_ignores_case_spacing_and_order():
    read_log, training = ReadLog(), [get_text_key(["Is it far?", "How far?"])]
    log_overlap(training, [get_text_key(["a", "b"])], "test", read_log)
    log_overlap(
        training, map(get_text_key, [["how  far ?", "IS IT FAR?"], ["a", "b"]]), "dev", read_log
    )
    assert read_log.lines == ["1 of the 2 dev examples are also in the training data."]
