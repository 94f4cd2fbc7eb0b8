"""MkDocs hooks that fill in the parts of the manual that come from the code.

The pages are plain Markdown, so that a git host shows them too. A page of docs/api/ lists public names, each with a
link to its source file. In the built site, the name's signature and docstring follow the list.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from gses_stream.cli.main import _parser

ENTRY = re.compile(r"^- \[`([\w.]+)`\]\(\.\./\.\./(gses_stream/[\w/]+)\.py\)", re.MULTILINE)
_LIST = re.compile(r"^- \[`.*\n(?:(?:- |  ).*\n)*", re.MULTILINE)
_LINK = re.compile(r"(?<!!)\[([^\]\n]+)\]\((\.\./[^)#]*)[^)]*\)")
_COMMANDS = "<!-- commands -->"
# The members to show, for classes whose other members are internal or are shown on a base class.
_MEMBERS = {
    "CopyBlend": ["__call__"],
    "GSES": ["__call__"],
    "Operator": ["__call__", "draw", "edit", "suits_evaluation"],
    "Draws": ["uniform", "whole", "chance", "key", "for_each_step"],
    "Scenes": ["resized", "cropped", "with_kernel"],
    "DetectionLoader": ["to_coco", "ground_truth", "stop_mixing"],
    "Trainer": ["detect"],
    "Labels": [],
    **{name: [] for name in ("ClassificationLoader", "RestorationLoader", "DataModule", "LogCocoScores", "Kernel")},
}
_MADE_BY_LOADERS = "Loader", "Draws", "Scenes", "Stats"  # so their constructors are not shown


class PlainDefaults(griffe.Extension):
    """Shows the values that these fields' defaults stand for, in place of the classes that check or mark them."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if str(attr.value) == "_Epoch()":
            attr.value = "0" if attr.name == "from_epoch" else "None"
        elif marked := re.fullmatch(r"options\.Default\((.*)\)", str(attr.value)):
            attr.value = marked[1]
        if str(attr.annotation) == "ClassVar":  # griffe takes a bare one for a dataclass's field
            attr.labels = {"class-attribute"}


def _definition(name: str, module: str) -> str:
    return f"{module.replace('/', '.')}.{name.rpartition('.')[2]}"


def _directive(name: str, module: str, level: int) -> str:
    """Asks mkdocstrings for a name's documentation, under the heading that users know it by."""
    label = ".".join(name.split(".")[-2:]) if name.startswith("gses_stream.") else name
    options = {"heading": name, "toc_label": label, "heading_level": level}
    if (own := name.rpartition(".")[2]) in _MADE_BY_LOADERS:
        options |= {"merge_init_into_class": False}
    if own in _MEMBERS:
        options |= {"members": _MEMBERS[own] or False, "inherited_members": _MEMBERS[own]}
    elif module.startswith(("gses_stream/ops/", "gses_stream/degradations/")):
        options |= {"members": ["__call__"], "inherited_members": False}  # the others are for the loaders to call
    return f"::: {_definition(name, module)}\n    options: {options}\n"


def _with_docstrings(markdown: str) -> str:
    def expanded(listed: re.Match[str]) -> str:
        level = 3 if "\n## " in markdown[: listed.start()] else 2
        summary = ENTRY.sub(lambda entry: f"- [`{entry[1]}`](#{_definition(entry[1], entry[2])})", listed[0])
        return "\n".join([summary, *(_directive(name, module, level) for name, module in ENTRY.findall(listed[0]))])

    return _LIST.sub(expanded, markdown + "\n")


def _helps(parser: argparse.ArgumentParser) -> Iterator[str]:
    """A section for the parser, and one for each of its commands."""
    parser.formatter_class = lambda prog: argparse.HelpFormatter(prog, width=88)
    yield f"{'#' * max(2, len(parser.prog.split()))} {parser.prog}\n\n```text\n{parser.format_help()}```\n"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _helps(command)


def _without_links_to_source(markdown: str, page: Path, manual: Path) -> str:
    """The site holds only the manual, so a link to another file of the repository becomes its text."""

    def kept(link: re.Match[str]) -> str:
        return link[0] if (page.parent / link[2]).resolve().is_relative_to(manual.resolve()) else link[1]

    return _LINK.sub(kept, markdown)


def on_page_markdown(markdown: str, page: Any, config: Any, **_: Any) -> str:
    if page.file.src_uri.startswith("api/"):
        markdown = _with_docstrings(markdown)
    if _COMMANDS in markdown:
        markdown = markdown.replace(_COMMANDS, "\n".join(_helps(_parser())))
    return _without_links_to_source(markdown, Path(page.file.abs_src_path), Path(config.docs_dir))
