"""A run's output files, and predictions with its saved model."""

import json

import pyarrow.parquet
import pytest
import torch
import transformers
from helpers import have_same_weights, read_run_metrics, write_rows
from torch.testing import assert_close

from data import InputError
from data.sources import BUNDLED, SOURCES
from gpt2 import GPT2
from tasks.metrics import compute_chrf
from tasks.predictor import load_run
from tasks.prompts import Template

REVIEWS = [
    {"text": f"film number {index}", "label": ["Bad", "Good"][index % 2]} for index in range(12)
]
NUMERIC_REVIEWS = [row | {"label": index % 2} for index, row in enumerate(REVIEWS)]


def compute_transformers_logits(directory, prompt):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory.model)
    inputs = transformers.AutoTokenizer.from_pretrained(directory.model)(
        prompt, return_tensors="pt"
    )
    return model.config.id2label, model(**inputs).logits[0]


@pytest.mark.parametrize("mode", ["full-model", "last-linear-layer", "lora"])
def test_transformers_gives_the_same_sentiment(run, mode):
    directory = run("sentiment", fine_tune_mode=mode, lr=1e-2)
    text = "So badly made that I walked out halfway."
    names, logits = compute_transformers_logits(
        directory, f"Review: {text}\nOverall, the movie was"
    )
    expected = dict(zip(names.values(), logits.softmax(dim=0).tolist(), strict=True))
    assert directory.read_lines("predictions/dev.jsonl")[0]["probabilities"] == pytest.approx(
        expected, abs=1e-4
    )
    assert load_run(directory.path, "cpu")(text) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("head", ["tokens", "linear"])
def test_transformers_gives_the_same_paraphrase(run, head):
    directory = run("paraphrase", head=head, lr=1e-2)
    pair = ("Why so?", "How so?")
    prompts = [
        f'Is "{a}" a paraphrase of "{b}"? Answer "yes" or "no":' for a, b in (pair, pair[::-1])
    ]
    logits = sum(compute_transformers_logits(directory, prompt)[1] for prompt in prompts) / 2
    assert [*load_run(directory.path, "cpu")(*pair).values()] == pytest.approx(
        logits.softmax(0).tolist(), abs=1e-4
    )


def test_transformers_loads_a_sonnet_model(run):
    directory = run("sonnet", lr=1e-2)
    ids = torch.arange(9)[None]
    model = GPT2.from_pretrained(directory.path)
    transformers_model = transformers.AutoModelForCausalLM.from_pretrained(directory.model)
    assert_close(transformers_model(ids).logits, model.logits(model(ids)))
    assert load_run(directory.path, "cpu")("One line / and two").startswith("One line\nand two\n")


def test_every_input_row_is_predicted_in_order_and_spelling(run, tmp_path, capsys):
    train = write_rows(tmp_path / "train.jsonl", [*REVIEWS, {"text": "no label"}])
    dev = write_rows(tmp_path / "dev.jsonl", [REVIEWS[0] | {"label": "BAD"}, {"text": "new"}])
    test = write_rows(
        tmp_path / "test.jsonl",
        [
            {"id": row_id, "text": text}
            for row_id, text in [("z", "long " * 900), ("a", ""), ("=1+1", "x")]
        ],
    )
    directory = run("sentiment", train=train, dev=dev, test=test)
    output = "".join(capsys.readouterr())
    for count in (
        "skipped 1 row without a label",
        "1 row without a label: predicted",
        "1 of the 2 dev examples",
        "1 of 3 texts were truncated",
    ):
        assert count in output
    rows = directory.read_lines("predictions/test.jsonl")
    assert [row["id"] for row in rows] == ["z", "a", "=1+1"] and rows[1]["prediction"] is None
    assert {rows[0]["prediction"], rows[2]["prediction"]} <= {"Bad", "Good"}
    submission = (
        (directory.path / "predictions/test-submission.csv")
        .read_text(encoding="utf-8")
        .splitlines()
    )
    assert submission[:2] == ["id \t Predicted_Sentiment ", f"z, {rows[0]['prediction']} "]
    assert submission[3].startswith("'=1+1, ")
    assert (
        read_run_metrics(directory).keys() == {"train", "dev"}
        and read_run_metrics(directory)["dev"]["examples"] == 1
    )

    second_run = run(
        "sentiment", model=str(directory.path), epochs=0, test=test, out=tmp_path / "again"
    )
    assert second_run.read_lines("predictions/test.jsonl") == rows


def test_paraphrase_submissions_use_the_courses_token_ids(run):
    directory = run("paraphrase", epochs=0)
    lines = (
        (directory.path / "predictions/dev-submission.csv").read_text(encoding="utf-8").splitlines()
    )
    rows = directory.read_lines("predictions/dev.jsonl")
    assert lines[1:] == [
        f"{row['id']}, {8505 if row['prediction'] == '1' else 3919} " for row in rows
    ]


def test_glue_splits_get_no_course_submission(run, tmp_path):
    rows = [
        {"question1": f"Why {index}?", "question2": "How?", "label": index % 2, "idx": index}
        for index in range(8)
    ]
    for name in SOURCES["glue-qqp"].file_names.values():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name)
    user_file = write_rows(tmp_path / "test.jsonl", rows)
    directory = run("paraphrase", dataset="glue", data_dir=tmp_path, test=user_file)
    actual = {path.name for path in (directory.path / "predictions").iterdir()}
    assert actual == {"dev.jsonl", "test.jsonl", "test-submission.csv"}


def test_excel_copy_trains_to_the_same_weights(run, tmp_path):
    clean = (
        (BUNDLED / "demo-sentiment-train.tsv")
        .read_text(encoding="utf-8")
        .replace("cliche", "cliché")
        .replace("film", "film’s")
    )
    (tmp_path / "clean.tsv").write_text(clean, encoding="utf-8")
    saved = "My reviews;;\n;;\n" + clean.replace("\t", ";").replace("sentence", "Sentence") + ";;\n"
    (tmp_path / "excel.csv").write_text(saved, encoding="cp1252", newline="\r\n")
    assert have_same_weights(
        *(
            run("sentiment", train=tmp_path / name, out=tmp_path / name[0])
            for name in ("clean.tsv", "excel.csv")
        )
    )


def test_test_labels_affect_only_test_metrics(run, tmp_path):
    train = write_rows(tmp_path / "train.jsonl", REVIEWS)
    directories = []
    for label in ("Good", "Bad"):
        test = write_rows(tmp_path / "test.jsonl", [{"text": "unseen", "label": label}])
        directories.append(run("sentiment", train=train, test=test, out=tmp_path / label))
    assert have_same_weights(*directories)
    accuracies = [read_run_metrics(directory)["test"]["accuracy"] for directory in directories]
    assert sorted(accuracies) == [0, 1]


@pytest.mark.parametrize(
    ("train", "dev", "message"),
    [
        (REVIEWS[::2], REVIEWS, "train.jsonl: needs at least two classes"),
        (
            REVIEWS,
            [REVIEWS[0], {"text": "x", "label": "Meh"}],
            "dev.jsonl, line 2: the label 'Meh'",
        ),
        (
            [*NUMERIC_REVIEWS, {"text": "x", "label": "about 1"}],
            NUMERIC_REVIEWS,
            "line 13: the label 'about 1'",
        ),
        (
            [*NUMERIC_REVIEWS, {"text": "Total", "label": 6}],
            NUMERIC_REVIEWS,
            "line 13: .* row of totals",
        ),
        ([{"text": "x", "label": index} for index in range(30)], REVIEWS, "30 different labels"),
    ],
)
def test_bad_labels_are_refused_before_a_model_loads(create_task, tmp_path, train, dev, message):
    files = {
        name: write_rows(tmp_path / f"{name}.jsonl", rows)
        for name, rows in [("train", train), ("dev", dev)]
    }
    with pytest.raises(InputError, match=message):
        create_task("sentiment", model=str(tmp_path / "absent"), **files)


def test_head_is_reinitialized_when_labels_differ(run, tmp_path):
    five_class_run = run("sentiment", out=tmp_path / "five")
    two_class_run = run(
        "sentiment",
        model=str(five_class_run.path),
        train=write_rows(tmp_path / "two.jsonl", REVIEWS),
    )
    assert load_run(two_class_run.path, "cpu")("fine").keys() == {"Bad", "Good"}


@pytest.mark.parametrize("texts", [("long " * 400, "short"), ("日本 " * 300, "words " * 300)])
def test_truncation_keeps_the_template(tokenizer, texts):
    ids, was_truncated = Template('Is "{}" like "{}"? Answer:').encode(texts, tokenizer, 128)
    prompt = tokenizer.decode(ids)
    assert was_truncated and 110 < len(ids) <= 128
    assert (
        prompt.startswith(f'Is "{texts[0][:4]}')
        and f'like "{texts[1][:5]}' in prompt
        and prompt.endswith('"? Answer:')
    )


def test_chrf_scores_every_hypothesis():
    references = ["the first poem", "the second poem", "the third poem"]
    assert (
        compute_chrf(references, references)
        == 100
        > compute_chrf([*references[:2], "something else"], references)
    )


def test_report_escapes_user_text(run, tmp_path):
    rows = [{"text": "<script>alert(1)</script>", "label": f"<i>{index % 2}"} for index in range(8)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    directory = run(
        "sentiment", train=path, dev=path, template="<script>{}", loss="dpo", charts=True
    )
    page = (directory.path / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert" in page and "<script" not in page and "<i>" not in page
    assert "rewards/chosen" in page and "src=" not in page


def test_config_records_what_is_needed_to_repeat_a_run(run):
    directory = run("sentiment", preset="report", limit=10)
    config = json.loads((directory.path / "config.json").read_bytes())
    assert config["format_version"] == 3
    # PyPI's CUDA builds leave their "+cu130" out of the package's metadata.
    assert config["versions"]["torch"] in (torch.__version__, torch.__version__.partition("+")[0])
    assert len(config["data"]["train"]["sha256"]) == 64 and config["settings"]["template"] == "{}"
    assert read_run_metrics(directory)["train"]["examples"] == 10


def test_run_predicts_on_its_own_training_file(run, tmp_path):
    rows = "".join(
        f"{index % 2};Заголовок {index};Отличный фильм номер {index}\n" for index in range(12)
    )
    (path := tmp_path / "odd.csv").write_text(rows, encoding="cp1251")
    directory = run(
        "sentiment", train=path, encoding="cp1251", text_column="3", label_column="1", loss="dpo"
    )
    (dev,) = directory.read_lines("predictions/dev.jsonl")
    applied = load_run(directory.path, "cpu").apply_to_file(path, encoding="cp1251")
    assert applied[int(dev["id"])]["probabilities"] == pytest.approx(dev["probabilities"], abs=1e-5)

    pairs = directory.path / "preferences.jsonl"
    predict = load_run(
        run("sentiment", preferences=pairs, loss="dpo", out=tmp_path / "next").path, "cpu"
    )
    applied = predict.apply_to_file(pairs)
    assert len(applied) == 11 and applied[0]["probabilities"] == pytest.approx(
        predict("Отличный фильм номер 0"), abs=1e-5
    )
