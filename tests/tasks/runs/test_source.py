"""Runs with an edited loss are compared as separate groups."""

import runpy

from compare_runs import score_row
from tasks.losses import LOSSES
from tasks.runs.comparison import compare_run_groups

LOSS_SOURCE = """
from tasks.losses import register

@register("margin")
def margin(pairs):
    return (1 - pairs.chosen.logp + pairs.rejected.logp).relu()
"""


def test_edited_loss_forms_its_own_group_but_edited_comment_does_not(run, tmp_path, monkeypatch):
    monkeypatch.setitem(LOSSES, "margin", LOSSES["dpo"])  # so that the entry is removed afterwards
    sources = [
        LOSS_SOURCE,
        LOSS_SOURCE.replace("    return", "    # A hinge loss.\n    return"),
        LOSS_SOURCE.replace("(1 -", "(2 -"),
    ]
    assert len(set(sources)) == 3
    run_paths = []
    for seed, source in enumerate(sources):
        path = tmp_path / f"loss_{seed}.py"
        path.write_text(source, encoding="utf-8")
        runpy.run_path(str(path))
        directory = run("sentiment", loss="margin", limit=8, seed=seed, out=tmp_path / str(seed))
        run_paths.append(directory.path)

    rows = compare_run_groups(run_paths, score_row)
    original, edited = (row for row in rows if row.metric == "accuracy")
    assert (original.seeds, edited.seeds) == (2, 1)
    assert edited.settings.startswith("source[loss margin]=")
    assert edited.settings != original.settings
