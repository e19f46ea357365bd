"""Decides whether a build has the GPU back end, for which cards, and with which nvcc.

Run as a program, it prints what must come from PyPI.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# A later nvcc writes PTX that a 580 driver cannot read.
NVCC_PACKAGES = [
    f"nvidia-{part}==13.0.*"
    for part in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm")
]


def output_of(*command: str) -> str:
    """What a program prints, or nothing if there is no such program."""
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True).stdout


def cards() -> list[tuple[int, int]]:
    """The architecture of each of this machine's cards, and its driver's version."""
    table = output_of(
        "nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"
    )
    rows = re.findall(r"^(\d+)\.(\d), (\d+)", table, re.MULTILINE)
    return [(int(major + minor), int(driver)) for major, minor, driver in rows]


def usable_cards() -> list[str]:
    """Names such as "sm_86", for the cards that CUDA 13 can drive."""
    found = {architecture for architecture, driver in cards() if driver >= 580}
    return [f"sm_{architecture}" for architecture in sorted(found) if architecture >= 75]


def find_nvcc() -> str | None:
    """nvcc 13, from the PATH or else from PyPI's packages."""
    from_pypi = (f"{folder}/nvidia/cu13/bin" for folder in sys.path)
    for folder in [*os.get_exec_path(), *from_pypi]:
        nvcc = str(Path(folder, "nvcc").absolute())
        if "release 13." in output_of(nvcc, "--version"):
            return nvcc
    return None


def wants_gpu() -> bool:
    setting = os.environ.get("PYCONV_CUDA", "")
    if setting not in ("", "0", "1"):
        sys.exit(f"PYCONV_CUDA is {setting!r}; it must be 1, for the GPU back end, or 0")
    return setting == "1" if setting else bool(usable_cards() or find_nvcc())


def requirements() -> list[str]:
    """Also says why a card that is present will go unused."""
    if (present := cards()) and not usable_cards():
        architecture, driver = max(present)
        print(
            f"pyconv cannot use this machine's GPU, an sm_{architecture} with a {driver} driver: "
            "it needs sm_75 and 580, or later.",
            file=sys.stderr,
        )
    return NVCC_PACKAGES if wants_gpu() and not find_nvcc() else []


def cmake_definitions() -> dict[str, str]:
    if not wants_gpu():
        return {"PYCONV_CUDA": "OFF"}
    nvcc = find_nvcc()
    if not nvcc:
        sys.exit(
            f"The GPU back end needs nvcc 13. Install {' '.join(NVCC_PACKAGES)}, "
            "or set PYCONV_CUDA=0 to build for the CPU only."
        )
    code = os.environ.get("PYCONV_GPU_CODE") or ",".join(usable_cards())
    return {"PYCONV_CUDA": "ON", "CMAKE_CUDA_COMPILER": nvcc, "PYCONV_GPU_CODE": code}


if __name__ == "__main__":
    print(*requirements(), sep="\n")
