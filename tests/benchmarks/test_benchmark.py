from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ROOT, run_script

from benchmarks import counts, gpu_check, ours, peers
from benchmarks.job import Job
from benchmarks.measure import Result, measure_group, split_into_groups
from benchmarks.workloads import WORKS, create_batches


@pytest.mark.parametrize("name", ["sst-recipe", "qqp-dpo", "sonnet-dpo", "12-poems", "predict"])
def test_both_sides_of_the_benchmark_do_all_of_the_work(tiny_model_path, monkeypatch, name):
    monkeypatch.setattr(peers, "PAD", 1200)
    work = WORKS[name]
    batches = [
        [
            (
                [item % 1200 for item in ids],
                label,
                [[item % 1200 for item in answer] for answer in answers],
            )
            for ids, label, answers in batch[:3]
        ]
        for batch in create_batches(work, 2, None, 0)
    ]
    classes = 0 if work.data == "sonnets" else 5
    job = Job(
        work.kind,
        classes,
        batches,
        6,
        str(tiny_model_path),
        "cpu",
        "fp32",
        lm_weight=work.lm_weight,
    )
    our_results, peer_results = (side.prepare_pass(job)() for side in (ours, peers))
    if work.kind == "sample":
        assert np.shape(our_results) == (2, 3, 6)
        prompts = [max(len(ids) for ids, *_ in batch) for batch in batches]
        assert [item.size(1) - 6 for item in peer_results] == prompts
    elif work.kind == "predict":
        assert len(our_results) == sum(map(len, peer_results)) == 6
    else:
        assert len(our_results) == len(peer_results) == 2
        if work.kind == "dpo":
            assert [our_results[0]["loss"], peer_results[0]] == pytest.approx(
                [np.log(2)] * 2, abs=1e-3
            )


def test_workers_warm_up_together_and_a_failed_one_is_left_out(tiny_model_path, capsys):
    batch = [([1, 2, 3 + index], index % 2, []) for index in range(5)]
    job = Job("ce", 2, [batch], 0, str(tiny_model_path), "cpu", "fp32", profiles=True)
    result, failed = measure_group([job, replace(job, model="/no/such/model")], timeout=200)
    assert failed is None and "/no/such/model" in capsys.readouterr().err
    assert result.rate > 0 and result.profile["calls"]["aten::addmm"] == 4 * 2
    assert result.profile["allocated_bytes"] > 4 * 1201 * 32
    assert len(counts.format_profile("tiny", job, result, 3).splitlines()) == 1 + 3


def test_worker_is_stopped_at_its_time_limit(tiny_model_path, capsys):
    job = Job("ce", 2, [], 0, str(tiny_model_path), "cpu", "fp32")
    assert measure_group([job], timeout=0.01) == [None]
    assert "reached its time limit" in capsys.readouterr().err


def test_groups_of_jobs_fit_the_free_gpu_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (15 * 2**30, 16 * 2**30))
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    kinds = ["ce", "dpo", "predict", "ce", "sample"]
    jobs = [Job(kind, 2, [], 0, "", "cuda:0", "bf16") for kind in kinds]
    assert list(map(len, split_into_groups(jobs))) == [3, 2]


def test_gpu_check_compares_both_variants_with_the_compiled_peer():
    results = [Result(rate, 1, 2) for rate in (6000, 1000, 4000, 8000)]
    assert "| 1,000 | 4,000 | 6,000 (1.50×) | 8,000 (2.00×) |" in gpu_check.format_row(
        "sst", results
    )
    results[2] = None
    assert "| 1,000 | not measured | 6,000 | 8,000 |" in gpu_check.format_row("sst", results)


def test_memory_reports_the_peak_of_a_whole_script(tmp_path):
    script = tmp_path / "allocate.py"
    script.write_text("import sys\nb'x' * int(sys.argv[2]) * 2**20", encoding="utf-8")
    result = run_script("benchmarks/memory.py", script, "--size", 1024, PYTHONPATH=str(ROOT))
    assert 1 < float(result.stdout.split()[-2]) < 2.5
