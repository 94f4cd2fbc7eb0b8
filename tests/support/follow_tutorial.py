"""Follows a tutorial's page in the current folder, in one process, with its training cut to a few steps.

    python follow_tutorial.py PAGE

A Python block is saved under the name in its first line. Each command is run, except to install or download.
"""

import re
import runpy
import shlex
import sys
from pathlib import Path

from gses_stream.cli.main import main

_SETUP = ("pip", "mkdir", "git")


def follow(page):
    shortened = re.sub(r"(epochs=|STEPS = |--steps )\d+", r"\g<1>2", page)
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", shortened, re.DOTALL | re.MULTILINE):
        if language == "python":
            Path(re.match(r"# (\w+\.py)\n", block)[1]).write_text(block)
            continue
        for line in block.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "gses-stream":
                assert main(arguments) == 0, line
            elif program == "python":
                sys.argv = arguments
                runpy.run_path(arguments[0], run_name="__main__")
            else:
                assert program in _SETUP, line


if __name__ == "__main__":
    follow(Path(sys.argv[1]).read_text())
