"""Machines that the tests cannot run on, through stubs for what torch reports there."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from gpt2 import ModelError, Runtime
from gpt2.fast import devices


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_t4_gets_fp16_and_newer_gpus_bf16(one_gpu, monkeypatch, capability, expected):
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    runtime = Runtime.choose()
    assert (runtime.device.type, runtime.precision) == ("cuda", expected)


@pytest.mark.parametrize("cause", ["The NVIDIA driver is too old", "no kernel image is available"])
def test_gpu_that_fails_to_initialize_gets_advice(one_gpu, monkeypatch, capsys, cause):
    def raise_error(*_, **__):
        raise RuntimeError(f"{cause}\nmore detail")

    monkeypatch.setattr(torch, "ones", raise_error)
    assert Runtime.choose().device.type == "cpu"
    output = capsys.readouterr().err
    assert cause in output
    assert "Python 3.14" in output and "cu126" in output
    with pytest.raises(ModelError, match="pip install"):
        Runtime.choose("cuda")


def test_gpu_with_a_cpu_build_gets_advice(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(devices.shutil, "which", lambda _: "nvidia-smi.exe")
    assert Runtime.choose("cpu").device.type == "cpu" and not capsys.readouterr().err
    assert Runtime.choose().device.type != "cuda" and "pytorch.org" in capsys.readouterr().err


def test_long_texts_come_in_few_shapes_on_mps():
    cpu = Runtime.choose("cpu", "fp32")
    sizes = torch.randint(100, 400, (100, 6), generator=torch.Generator().manual_seed(0)).tolist()

    def collect_shapes(runtime):
        return {runtime.pack([[n] * k for n, k in enumerate(batch)]).ids.shape for batch in sizes}

    assert len(collect_shapes(replace(cpu, device=torch.device("mps")))) <= 12
    assert len(collect_shapes(cpu)) > 60


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [({"avx512_bf16": True}, "bf16"), ({"avx512_bf16": False}, "fp32"), ({"neon": True}, "fp32")],
)
def test_cpu_gets_bf16_only_with_its_instructions(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert devices.choose_precision(torch.device("cpu"))[0] == expected


@torch.no_grad()
def test_inference_runs_without_torchs_private_operators(model, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    runtime = Runtime.choose("cpu", "fp32")
    ids = torch.arange(6)[None]
    with runtime.inference(model):
        actual = [model(ids) for _ in range(2)]  # the second call would prepack the weights
    assert_close(actual, [model(ids)] * 2)
