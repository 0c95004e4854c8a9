"""Fixtures that the readers' tests share."""

import pytest

from data.read_log import ReadLog


@pytest.fixture
def read_log():
    return ReadLog()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.jsonl"
