"""The columns of texts and labels: chosen in the training file, and found again in the others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from data import InputError
from data.columns import (
    ID,
    create_missing_column_error,
    find_text_columns,
    get_unused_columns,
    resolve_columns,
)
from data.headers import normalize_name
from data.labels import get_classes, is_fraction, looks_like_labels
from data.tables import Column, Table

# Any other column, even one called `class` or `rating`, may describe a row without labelling it.
UNAMBIGUOUS_LABEL_NAMES = ["label", "sentiment", "isduplicate"]
TIE = Column(["tie", "doubtful"])
GROUP = Column(["group id", "batch id", "sentence id", "document id", "doc id", "thread id"])
OPTIONAL_COLUMNS = {"id": ID, "tie": TIE, "group": GROUP}


@dataclass(frozen=True)
class Layout:
    """The columns that a training file used: those of the texts, and then the label's."""

    names: tuple[str, ...]  # empty strings if the file has no header
    numbers: tuple[int, ...]  # from 1
    width: int  # the file's column count

    def __post_init__(self) -> None:
        for name in ("names", "numbers"):  # JSON returns them as lists
            object.__setattr__(self, name, tuple(getattr(self, name)))


def resolve_training_columns(
    table: Table, texts: Mapping[str, Column], label: Column
) -> tuple[dict[str, int], Layout]:
    """Return each role's index. A column without a known name is used if it is the only option."""
    if len(table.header) == 1:
        line, (cell,) = table.rows[0]
        raise InputError(
            f"{table.path}, line {line}: only one column, but training needs texts and "
            f"labels. A row reads {cell[:60]!r}. Save the file with the plain text "
            "and the label in separate columns, with a tab between them."
        )
    indices = resolve_columns(table, {**texts, "label": label, **OPTIONAL_COLUMNS})
    # Without names, a further column might be a title, an id or another label.
    may_infer = table.has_header or len(get_unused_columns(table, {})) == len(texts) + 1
    indices |= _infer_texts(table, texts, indices, may_infer)
    label_name = normalize_name(table.header[indices["label"]]) if "label" in indices else ""
    if may_infer and not label.is_explicit and label_name not in UNAMBIGUOUS_LABEL_NAMES:
        indices |= _infer_label(table, label, indices)
    if "label" not in indices:
        raise create_missing_column_error(table, "label", label)
    used = [indices[role] for role in (*texts, "label")]
    names = tuple(table.header[index] for index in used)
    return indices, Layout(names, tuple(index + 1 for index in used), len(table.header))


def get_held_out_columns(
    texts: Mapping[str, Column], label: Column | None, layout: Layout | None
) -> dict[str, Column]:
    """Return the columns of a dev or test file, with the training file's names first."""
    columns = {**texts, "label": replace(label or Column([]), required=False)}
    saved = zip(list(columns), layout.names, layout.numbers, strict=True) if layout else ()
    for role, name, number in saved:
        column = columns[role]
        # In a run's dev and test files, its column numbers refer to the training file's columns.
        if column.is_explicit and not (label and column.names[0] == str(number)):
            continue
        if role != "label":
            columns[role] = Column([name, *column.names], column.required, column.option)
        elif label:
            has_synonyms = not name or normalize_name(name) in UNAMBIGUOUS_LABEL_NAMES
            columns[role] = Column([name, *UNAMBIGUOUS_LABEL_NAMES] if has_synonyms else [name])
    return columns | {"id": ID}


def resolve_held_out_columns(
    table: Table, texts: Mapping[str, Column], columns: Mapping[str, Column], layout: Layout | None
) -> dict[str, int]:
    """Return each role's index in a dev or test file. `columns` are `get_held_out_columns`'."""
    indices = resolve_columns(table, columns)
    width = len(table.header)
    if layout and not table.has_header and layout.width - width in (0, 1):
        numbers = dict(zip([*texts, "label"], layout.numbers, strict=True))
        if width < layout.width:  # the same columns without the label's
            label_number = numbers.pop("label")
            numbers = {role: number - (number > label_number) for role, number in numbers.items()}
        for role, number in numbers.items():
            if not columns[role].is_explicit:
                indices.setdefault(role, number - 1)
    missing = {role: column for role, column in texts.items() if role not in indices}
    indices |= resolve_columns(table, missing)
    # In a single column, an unknown header cannot be distinguished from the first text.
    may_infer = width > 1 if table.has_header else width <= len(texts) + 1
    return indices | _infer_texts(table, texts, indices, may_infer)


def _infer_texts(
    table: Table, texts: Mapping[str, Column], indices: Mapping[str, int], may_infer: bool
) -> dict[str, int]:
    """Return the missing text columns, if exactly that many unused columns contain text."""
    missing = [role for role in texts if role not in indices]
    candidates = find_text_columns(table, indices) if missing and may_infer else []
    if len(candidates) != len(missing):
        raise create_missing_column_error(table, missing[0], texts[missing[0]])
    return dict(zip(missing, candidates, strict=True))


def _infer_label(table: Table, label: Column, indices: Mapping[str, int]) -> dict[str, int]:
    """Return the only column that could be the label, or {} for none. Refuse two."""
    samples = {index: table.sample_cells(index) for index in get_unused_columns(table, indices)}
    candidates = [index for index, cells in samples.items() if looks_like_labels(cells)]
    if "label" in indices:
        labels = samples[indices["label"]] = table.sample_cells(indices["label"])
        candidates = [index for index in candidates if not _are_synonyms(labels, samples[index])]
        candidates.append(indices["label"])
    elif not candidates and len(samples) == 1:
        # The last column may have many classes. Scores are refused later, with their own message.
        ((index, cells),) = samples.items()
        classes = get_classes(cells)
        if 2 * len(classes) <= len(cells) or any(map(is_fraction, classes)):
            candidates = [index]
    if len(candidates) > 1:
        choices = []
        for index in sorted(candidates):
            values = ", ".join(list(dict.fromkeys(samples[index]))[:5])
            choices.append(f"{table.format_name(index)} ({values[:80]})")
        raise InputError(
            f"{table.path}: the label could be {' or '.join(choices)}. "
            f"Choose one with {label.option}."
        )
    return {"label": candidates[0]} if candidates else {}


def _are_synonyms(first: list[str], second: list[str]) -> bool:
    """Return whether two columns correspond one to one, as `class` and `class_name` do."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))
