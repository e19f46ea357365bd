"""Installs pyconv as its users do, each way in a fresh environment outside the checkout.

`make check-install` runs this on what `make wheel` left in dist/, and on the latest commit. Run it
with PYCONV_CUDA=0, and with PYCONV_CUDA=1 and no nvcc on the PATH.
"""

import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MOST_MEGABYTES, MOST_WHEEL_MEGABYTES, MOST_IMPORT_MILLISECONDS = 10, 30, 50
wants_gpu = runpy.run_path(str(ROOT / "cmake/gpu_build.py"))["wants_gpu"]

IMPORT_TIME = """
import time, numpy
start = time.perf_counter()
import pyconv
print(1000 * (time.perf_counter() - start))
"""
# PyTorch asks for libgomp.so.1 as this does, and must get the copy that pyconv uses.
OPENMP_COPIES = """
import ctypes, pyconv
ctypes.CDLL("libgomp.so.1")
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line})
"""


def python(home: Path, *arguments: str | Path) -> str:
    """What the Python of the environment in `home` prints."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [home / "bin/python", *arguments]
    done = subprocess.run(command, cwd=home, env=environment, stdout=subprocess.PIPE, text=True)
    require(done.returncode == 0, f"{arguments} failed\n{done.stdout}")
    return done.stdout


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(f"check_install: {fault}")


def megabytes_besides_numpy(home: Path) -> float:
    (site,) = home.glob("lib/python*/site-packages")
    folders = [folder for folder in site.iterdir() if not folder.name.startswith("numpy")]
    return sum(path.stat().st_size for folder in folders for path in folder.rglob("*")) / 1e6


def check_installation(home: Path, source: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    before = megabytes_besides_numpy(home)
    python(home, "-m", "pip", "install", "--quiet", "--no-cache-dir", source)
    megabytes = megabytes_besides_numpy(home) - before

    python(
        home, "-c", re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[0]
    )
    config = python(home, "-m", "pyconv")
    milliseconds = min(float(python(home, "-c", IMPORT_TIME)) for _ in range(10))
    print(f"{source}\n{config}{megabytes:.1f} MB besides NumPy; imports in {milliseconds:.0f} ms\n")

    has_cuda = "built without CUDA" not in config
    require(has_cuda == wants_gpu(), "the GPU back end does not follow the machine and PYCONV_CUDA")
    require(has_cuda or megabytes < MOST_MEGABYTES, "the installation is too large")
    require(milliseconds < MOST_IMPORT_MILLISECONDS, "the import is too slow")
    for name in ("py.typed", "_bindings/calls.pyi", "capi.pxd"):
        require(list(home.glob(f"lib/*/site-packages/pyconv/{name}")), f"{name} is missing")


def check_bundled_openmp(home: Path) -> None:
    """It is the only copy, and threadpoolctl, fork and other people's builds work with it."""
    copies = python(home, "-c", OPENMP_COPIES).split()
    require(len(copies) == 1 and "/pyconv/" in copies[0], f"OpenMP is loaded from {copies}")
    tools = "cmake cython meson ninja scikit-build-core setuptools"
    tools += " hypothesis ml_dtypes pytest threadpoolctl"
    python(home, "-m", "pip", "install", "--quiet", *tools.split())
    tests = ROOT / "tests/capi/test_extensions.py", ROOT / "tests/ops/test_promises.py"
    print(python(home, "-m", "pytest", "-q", *tests, "-k", "extensions or fork or thread_count"))


def main() -> None:
    (wheel,), (sdist,) = ROOT.glob("dist/*.whl"), ROOT.glob("dist/*.tar.gz")
    require(wheel.stat().st_size < 1e6 * MOST_WHEEL_MEGABYTES, "the wheel is too large")
    for source in (wheel, sdist, f"git+{ROOT.as_uri()}"):
        with tempfile.TemporaryDirectory() as folder:
            check_installation(Path(folder), source)
            if source is wheel:
                check_bundled_openmp(Path(folder))


if __name__ == "__main__":
    main()
