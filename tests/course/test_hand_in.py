"""Real runs of a tiny model, on files in the course's format."""

import shutil

import pytest

from data import InputError
from hand_in import hand_in


@pytest.fixture
def data_dir(tmp_path, sonnet_data_directory):
    directory = shutil.copytree(sonnet_data_directory, tmp_path / "data")
    openings = directory / "sonnets_held_out.txt"
    openings.write_text(f"Sonnets\n\n145\n\n{openings.read_text('utf-8')}\n", encoding="utf-8")
    for stem, columns, label in [
        ("ids-cfimdb", "sentence", "sentiment"),
        ("quora", "sentence1\tsentence2", "is_duplicate"),
    ]:
        for split in ("train", "dev", "test-student"):
            texts = [
                "\t".join(f"a {split} {name} {index}" for name in columns.split())
                for index in range(6)
            ]
            rows = [f"id\t{columns}\t{label}"]
            rows += [f"{split}{index}\t{text}\t{index % 2}" for index, text in enumerate(texts)]
            if split == "test-student":
                rows = [row.rpartition("\t")[0] for row in rows]
            (directory / f"{stem}-{split}.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")
    return directory


@pytest.fixture
def train_run(run, data_dir, tmp_path):
    def train(task, name, **overrides):
        return run(task, data_dir=data_dir, out=tmp_path / name, **overrides).path

    return train


def test_hand_in_uses_starter_code_file_names(train_run, data_dir, tmp_path, capsys):
    frozen = train_run("sentiment", "frozen", dataset="cfimdb", fine_tune_mode="last-linear-layer")
    runs = [
        train_run("sentiment", "predicted", dataset="cfimdb", model=frozen, epochs=0),
        train_run("sentiment", "lora", dataset="cfimdb", fine_tune_mode="lora"),
        train_run("paraphrase", "paraphrase", epochs=0),
        train_run("sonnet", "sonnet", epochs=0),
    ]
    out = tmp_path / "predictions"
    hand_in(runs, data_dir, out)
    assert sorted(path.name for path in out.iterdir()) == [
        "full-model-cfimdb-dev-out.csv",
        "full-model-cfimdb-test-out.csv",
        "generated_sonnets.txt",
        "last-linear-layer-cfimdb-dev-out.csv",
        "last-linear-layer-cfimdb-test-out.csv",
        "para-dev-output.csv",
        "para-test-output.csv",
    ]
    header, first_row, *_ = (out / "para-test-output.csv").read_text().splitlines()
    assert header == "id \t Predicted_Is_Paraphrase "
    assert first_row in ("test-student0, 8505 ", "test-student0, 3919 ")
    output_rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["full-model-sst-test-out.csv", "missing"] in output_rows
    with pytest.raises(InputError, match="name a new directory"):
        hand_in(runs, data_dir, out)
    with pytest.raises(InputError, match="would both be last-linear-layer-cfimdb-dev-out.csv"):
        hand_in([frozen, *runs], data_dir, tmp_path / "other")


def test_hand_in_rejects_invalid_predictions(train_run, data_dir, tmp_path):
    runs = [
        train_run("paraphrase", "paraphrase", epochs=0),
        train_run("sonnet", "sonnet", epochs=0),
    ]
    labels, poems = (next(run.glob("predictions/test-submission.*")) for run in runs)
    header, *rows = labels.read_text().splitlines(keepends=True)
    for path, text, message in [
        (labels, "".join([header, *rows[::-1]]), "line 2: test-student5, where .* test-student0"),
        (labels, "".join([header, *rows[:-1]]), "line 7: nothing, where"),
        (labels, "".join([header, *rows, "extra, 8505"]), "line 8: extra, where .* has nothing"),
        (labels, f"{header}test-student0, 1", "must be one of 3919, 8505"),
        (poems, poems.read_text("utf-8") + "\n1609\nmore", "2 poems, where .* has 1"),
        (poems, "--Generated Sonnets-- \n\n0\nAnother poem", "poem 1 does not begin"),
        (data_dir / "quora-dev.csv", "a,b\n1,2", "not the course's file"),
        (data_dir / "quora-dev.csv", None, "no such file"),
        (runs[0] / "metrics.json", None, "unfinished"),
        (runs[0] / "config.json", None, "not a run's directory"),
        (poems, None, "no predictions for the course's files"),
    ]:
        original = path.read_bytes()
        if text is None:
            path.unlink()
        else:
            path.write_text(text, encoding="utf-8")
        with pytest.raises(InputError, match=message):
            hand_in(runs, data_dir, tmp_path / "predictions")
        path.write_bytes(original)
    assert not (tmp_path / "predictions").exists()
