import os

import pytest
import torch

from ewc_nb.engine.isolation import seeded
from ewc_nb.experiments import devices


def test_a_card_without_kernels_is_explained(monkeypatch):
    def ones(*size, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nCompile with...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    devices.check_works.cache_clear()
    assert devices.get_device("cpu").type == "cpu"
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.raises(ValueError, match=r'too old.*device="cpu"'):
        devices.get_device()


@pytest.mark.parametrize("name", ["meta", "nn", "accelerator", "cpu:1", "cpu:x"])
def test_what_is_no_device(name):
    with pytest.raises(ValueError, match="no device"):
        devices.get_device(name)


def test_a_containers_limits_count(monkeypatch, tmp_path):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib takes the least of this and the cgroup's quota
    assert devices.cores() == 1
    used = devices.psutil.Process().memory_info().rss
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(devices, "CONTAINER_LIMITS", [tmp_path / "missing", limit])
    limit.write_text("max\n")
    assert devices.free_memory(torch.device("cpu")) > 2 * 10**8
    limit.write_text(f"{used + 10**8}\n")
    assert devices.free_memory(torch.device("cpu")) < 2 * 10**8


def test_cuda_means_the_card_that_is_current_in_the_callers_thread(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(devices, "check_works", lambda device: None)
    assert [str(devices.get_device(name)) for name in (None, "cuda", "cuda:0")] == ["cuda:1", "cuda:1", "cuda:0"]


def test_each_way_to_run_out_of_memory_is_known():
    with pytest.raises(RuntimeError) as on_the_cpu:
        torch.empty(2**60, dtype=torch.uint8)
    assert devices.out_of_memory(on_the_cpu.value)
    for message in (
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory",
    ):
        assert devices.out_of_memory(RuntimeError(message))
    assert not devices.out_of_memory(RuntimeError("mat1 and mat2 shapes cannot be multiplied"))


@pytest.mark.skipif(os.name != "posix", reason="needs a shell script")
def test_a_card_that_torch_cannot_use_is_named_unless_it_is_hidden(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla K80, 470.82'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(devices, "unusable_card", devices.unusable_card.__wrapped__)
    assert devices.unusable_card() == ""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.warns(UserWarning, match=r"Tesla K80, driver 470\.82.*Using the CPU"):
        assert devices.get_device().type == "cpu"
    with pytest.raises(ValueError, match="Update the driver"):
        devices.get_device("cuda")


def test_a_card_that_has_not_started_is_handed_the_seed_and_then_the_users(monkeypatch):
    torch.manual_seed(5)
    handed = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", handed.append)
    with seeded(7):
        assert handed == [torch.initial_seed()] != [5]
    assert handed[1:] == [5]
