"""A comparison as Markdown, CSV, LaTeX or a plot."""

import csv
import io
import math
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from tasks.runs.comparison import UNBOUNDED_METRICS, ComparisonRow

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
)


def format_cells(row: ComparisonRow) -> list[str]:
    digits = 3 if row.metric in UNBOUNDED_METRICS else 1
    return [
        row.run,
        row.settings,
        str(row.seeds),
        f"{row.score:.{digits}f}",
        "" if math.isnan(row.spread) else f"{row.spread:.{digits}f}",
        f"{row.score_low:.{digits}f} to {row.score_high:.{digits}f}",
        f"{row.difference:+.{digits}f}",
        f"{row.low:+.{digits}f} to {row.high:+.{digits}f}",
    ]


def build_tables(rows: Sequence[ComparisonRow]) -> list[list[list[str]]]:
    """Return a table for each metric: a header, and a list of cells for each group of runs."""
    has_unverified = any(row.unverified for row in rows)
    tables = []
    for metric, metric_rows in groupby(rows, key=lambda row: row.metric):
        header = ["run", "settings", "seeds", metric, "spread", "95% interval"]
        header += ["against the first", "95% interval"]
        if has_unverified:
            header.append("not verified")
        table = [header]
        for row in metric_rows:
            cells = format_cells(row)
            if has_unverified:
                cells.append(row.unverified)
            table.append(cells)
        tables.append(table)
    return tables


def format_markdown(rows: Sequence[ComparisonRow]) -> str:
    def format_line(cells: list[str]) -> str:
        escaped = (re.sub(r"([|<*])", r"\\\1", cell).replace("\n", r"\n") for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    texts = []
    for header, *body in build_tables(rows):
        separator = ["---"] * len(header)
        texts.append("".join(map(format_line, [header, separator, *body])))
    return "\n".join(texts)


def format_latex(rows: Sequence[ComparisonRow]) -> str:
    def format_line(cells: list[str]) -> str:
        return " & ".join(cell.translate(LATEX_ESCAPES) for cell in cells) + " \\\\\n"

    texts = []
    for header, *body in build_tables(rows):
        alignment = "ll".ljust(len(header), "r")
        content = format_line(header) + "\\hline\n" + "".join(map(format_line, body))
        texts.append(f"\\begin{{tabular}}{{{alignment}}}\n{content}\\end{{tabular}}\n")
    return "\n".join(texts)


def format_csv_cell(cell: object) -> object:
    """Leave NaN empty, and escape text that a spreadsheet would evaluate, such as `=1+1`."""
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell


def format_csv(rows: Sequence[ComparisonRow]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(ComparisonRow._fields)
    writer.writerows([format_csv_cell(cell) for cell in row] for row in rows)
    return text.getvalue()


FORMATTERS = {".md": format_markdown, ".csv": format_csv, ".tex": format_latex}


def plot_differences(rows: Sequence[ComparisonRow], path: Path) -> None:
    """Save a plot of the first metric's differences to `path`."""
    rows = [row for row in rows if row.metric == rows[0].metric]
    figure = Figure(figsize=(7, 1 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    positions = range(len(rows))
    axes.hlines(positions, [row.low for row in rows], [row.high for row in rows])
    axes.plot([row.difference for row in rows], positions, "o")
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(positions, [row.run for row in rows], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel(f"{rows[0].metric} minus the first group's, with 95% interval")
    figure.savefig(path)
