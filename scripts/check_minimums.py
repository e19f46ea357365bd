"""Tests the built pyconv with the oldest version of each dependency that pyproject.toml allows.

    python scripts/check_minimums.py [--frameworks | --torch VERSION]

They go into a folder under build/, ahead of the installed ones, and nothing is compiled.
`--frameworks` adds PyTorch and JAX, which are a download of some gigabytes. `--torch` instead
runs the tests of pyconv.torch with that version of PyTorch, old or new.
"""

import argparse
import os
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
TESTS = [
    "tests/nn/test_checkpoint.py",
    "tests/nn/test_nn_losses.py",
    "tests/interop/test_arrays.py",
    "tests/interop/test_dask.py",
]
FRAMEWORK_TESTS = ["tests/interop"]
TORCH_TESTS = [
    str(path) for name in ("accelerate", "torch_") for path in ROOT.glob(f"tests/*/test_{name}*.py")
]


def minimums(frameworks: bool) -> list[str]:
    """Requirements such as "numpy==2.1"."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = [*map(Requirement, project["dependencies"] + extras["dask"])]
    if frameworks:
        optional = (r for extra in extras.values() for r in extra)
        requirements += [r for r in map(Requirement, optional) if r.name in ("torch", "jax")]
    return [
        f"{requirement.name}=={bound.version}"
        for requirement in requirements
        for bound in requirement.specifier
        if bound.operator == ">="
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--frameworks", action="store_true", help="PyTorch and JAX as well")
    choice.add_argument("--torch", metavar="VERSION", help="only PyTorch, at this version")
    options = parser.parse_args()

    if options.torch:
        pins, tests = [f"torch=={options.torch}"], TORCH_TESTS
    else:
        pins, tests = minimums(options.frameworks), TESTS + FRAMEWORK_TESTS * options.frameworks
    folder = ROOT / "build" / "minimums" / "_".join(pins).replace("==", "-")
    print("Testing with", *pins, flush=True)
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*pip, "--no-compile", "--target", folder, *pins], check=True)
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "--quiet", *tests]
    sys.exit(subprocess.call(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}))


if __name__ == "__main__":
    main()
