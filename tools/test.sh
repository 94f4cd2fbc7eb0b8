#!/usr/bin/env bash
# Installs everything into .venv-test, then lints, type-checks, builds the manual and tests. Arguments go to pytest.
# Set CUDA=12 on a machine whose driver is older than CUDA 13. No GPU is needed.
set -euo pipefail
cd "$(dirname "$0")/.."

python3 -m venv .venv-test
PATH="$PWD/.venv-test/bin:$PATH"
pip install --quiet --editable ".[cuda${CUDA:-13},dev]"
# The tests import imagecorruptions, and so OpenCV. The build that it brings needs libGL, which a bare
# server lacks, and the two builds overwrite each other.
pip uninstall --quiet --yes opencv-python
pip install --quiet --force-reinstall --no-deps opencv-python-headless

ruff check .
ruff format --check .
mypy
mkdocs build --strict
# Two workers suit a small machine and a single GPU alike. More threads in each would only get in the way.
OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist loadfile "$@"
