"""Files in, typed records out. Nothing here imports torch.

A reader has three stages: `tables` gives a table of cells, `columns` finds the column of each
role, and a converter (`labelled`, `preferences`, `poems`, `documents`) builds the records.
"""


class InputError(Exception):
    """Bad input or options. The commands print the message and exit with status 2."""


class InvalidRowError(Exception):
    """One row is malformed. The reader adds the path and the line to the message."""


class UnsupportedRowError(InvalidRowError):
    """A well-formed row gives no example. The message completes "skipped 3 rows ..."."""
