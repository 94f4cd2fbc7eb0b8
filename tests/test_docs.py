"""The manual's examples run, and its links lead somewhere, and its guides stay short."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from pairs import Pairs

from gses_stream.cli.main import _parser

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("shards/*.md")]
}
# test_tutorials.py follows the tutorials.
WITH_EXAMPLES = sorted(page for page, text in PAGES.items() if "```python" in text and "/tutorials/" not in page)


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_run(page, scenes, tmp_path, monkeypatch):
    (tmp_path / "shards").mkdir()
    datasets = {"coco": scenes, "coco-extra": scenes, "lol": Pairs(tmp_path / "lol", [(40, 60)] * 3)}
    for name, dataset in datasets.items():
        (tmp_path / "shards" / name).symlink_to(dataset.shards)
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "examples.py"  # a kernel is compiled from its file
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)))
    runpy.run_path(str(script))


@pytest.mark.parametrize("page", sorted(PAGES))
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_guides_commands_have_valid_arguments():
    text = "\n".join(text for page, text in PAGES.items() if page == "README.md" or "/guides/" in page)
    commands = re.findall(r"(?:^|`)gses-stream (\w+ [^`\n]+)", text.replace("\\\n", ""), re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        _parser().parse_args(shlex.split(command, comments=True))


def test_the_tutorials_and_guides_stay_under_10_000_words():
    assert sum(len(text.split()) for page, text in PAGES.items() if re.search("/(tutorials|guides)/", page)) < 10_000
