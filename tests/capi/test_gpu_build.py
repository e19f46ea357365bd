"""What a build chooses, on machines that are made up of a fake nvidia-smi and a fake nvcc."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

gpu_build = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "cmake/gpu_build.py"))

T4, TWO_KINDS = "7.5, 580.82.07", "12.0, 590.1\n8.6, 590.1\n8.6, 590.1"
VOLTA, OLD_DRIVER = "7.0, 580.82.07", "8.0, 550.54.15"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def program(path, output):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\necho '{output}'\n")
        path.chmod(0o755)

    def make(cards=None, nvcc=None, setting="", has_packages=False):
        if cards:
            program(tmp_path / "nvidia-smi", cards)
        if nvcc:
            program(tmp_path / "nvcc", f"Cuda compilation tools, release {nvcc}")
        if has_packages:
            program(tmp_path / "nvidia/cu13/bin/nvcc", "Cuda compilation tools, release 13.0")
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("PYCONV_CUDA", setting)
        monkeypatch.delenv("PYCONV_GPU_CODE", raising=False)
        monkeypatch.setattr(sys, "path", [str(tmp_path)])

    return make


@pytest.mark.parametrize(
    ("cards", "nvcc", "setting"),
    [
        (None, None, ""),
        (None, "12.8", ""),
        ("NVIDIA-SMI has failed", None, ""),
        (VOLTA, None, ""),
        (OLD_DRIVER, None, ""),
        (T4, "13.0", "0"),
    ],
)
def test_a_build_for_the_cpu_downloads_nothing(machine, capsys, cards, nvcc, setting):
    machine(cards, nvcc, setting)
    assert gpu_build.requirements() == []
    assert ("cannot use" in capsys.readouterr().err) == (cards in (VOLTA, OLD_DRIVER))
    assert gpu_build.cmake_definitions() == {"PYCONV_CUDA": "OFF"}


@pytest.mark.parametrize(
    ("cards", "nvcc", "setting", "code"),
    [
        (T4, None, "", "sm_75"),
        (T4, "12.8", "", "sm_75"),
        (TWO_KINDS, "13.1", "", "sm_86,sm_120"),
        (None, "13.0", "", ""),
        (None, None, "1", ""),
    ],
)
def test_a_build_for_the_cards_present_gets_nvcc_13(machine, tmp_path, cards, nvcc, setting, code):
    machine(cards, nvcc, setting)
    downloads = not (nvcc or "").startswith("13")
    assert ("nvidia-cuda-nvcc==13.0.*" in gpu_build.requirements()) == downloads
    machine(cards, nvcc, setting, has_packages=downloads)
    assert gpu_build.cmake_definitions() == {
        "PYCONV_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": str(tmp_path / ("nvidia/cu13/bin/nvcc" if downloads else "nvcc")),
        "PYCONV_GPU_CODE": code,
    }


@pytest.mark.parametrize(("setting", "message"), [("", "needs nvcc 13"), ("yes", "must be 1")])
def test_a_build_that_cannot_do_as_it_should_stops(machine, setting, message):
    machine(T4, setting=setting)
    with pytest.raises(SystemExit, match=message):
        gpu_build.cmake_definitions()
