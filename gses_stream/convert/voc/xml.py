"""Reads one image's Pascal VOC file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from xml.parsers import expat

from gses_stream import limits
from gses_stream.convert.entries import ORIENTED
from gses_stream.convert.label_files import fault, small
from gses_stream.errors import DataError
from gses_stream.store.class_maps import class_name

_FLAGS = ("difficult", "truncated", "occluded")
_FLAG_WORDS = {"": 0, "unspecified": 0, "false": 0, "no": 0, "true": 1, "yes": 1}
_LARGEST_COORDINATE = 1e15


@dataclass(slots=True)
class _Element:
    tag: str
    line: int
    pieces: list[str] = field(default_factory=list)
    children: list["_Element"] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces).strip()

    def all(self, tag: str) -> list["_Element"]:
        return [child for child in self.children if child.tag == tag]

    def text_of(self, tag: str) -> str:
        return next((child.text for child in self.children if child.tag == tag), "")

    def descendants(self) -> Iterator["_Element"]:
        for child in self.children:
            yield child
            yield from child.descendants()


class VocObject(NamedTuple):
    name: str
    fields: dict[str, Any]  # `bbox`, `area` and the rest, for its COCO annotation
    had_swapped_corners: bool


def _parse(path: Path) -> _Element:
    parser = expat.ParserCreate()
    open_elements = [_Element("", 0)]

    def start(tag: str, _attributes: object) -> None:
        if len(open_elements) > limits.MAX_NESTING:
            raise fault(path, parser.CurrentLineNumber, f"elements nest past the limit of {limits.MAX_NESTING}")
        element = _Element(tag.lower(), parser.CurrentLineNumber)
        open_elements[-1].children.append(element)
        open_elements.append(element)

    def refuse_entities(*_: object) -> NoReturn:
        raise fault(path, parser.CurrentLineNumber, "XML entities and DTDs are not read; remove the <!DOCTYPE>")

    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: open_elements.pop()
    parser.CharacterDataHandler = lambda text: open_elements[-1].pieces.append(text)
    parser.EntityDeclHandler = parser.AttlistDeclHandler = parser.SkippedEntityHandler = refuse_entities
    try:
        parser.Parse(small(path).read_bytes(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:  # the last two are for an unknown encoding
        raise DataError(f"{path} is not valid XML: {error}. Mend it, and save it as UTF-8") from error
    return open_elements[0].children[0]


def _plain(element: _Element) -> Any:
    """Text, or for an element with children a dict, in which a repeated tag has a list."""
    values: dict[str, list[Any]] = {}
    for child in element.children:
        values.setdefault(child.tag, []).append(_plain(child))
    return {tag: group if len(group) > 1 else group[0] for tag, group in values.items()} or element.text


def is_empty(path: Path) -> bool:
    return path.stat().st_size == 0


class VocFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._root = _parse(path)
        self.root_tag = self._root.tag
        self.file_name = self._root.text_of("filename")

    def _only(self, parent: _Element, tag: str) -> _Element:
        if len(found := parent.all(tag)) != 1:
            raise fault(self.path, parent.line, f"<{parent.tag}> has {len(found)} <{tag}> elements, and needs one")
        return found[0]

    def _number(self, element: _Element) -> float:
        try:
            number = float(element.text)
        except ValueError:
            number = math.nan
        if not abs(number) <= _LARGEST_COORDINATE:
            raise fault(self.path, element.line, f"<{element.tag}> is {element.text!r}; write a number such as 12.5")
        return number

    def _flag(self, element: _Element) -> int:
        known = _FLAG_WORDS.get(element.text.lower())
        return round(self._number(element)) if known is None else known

    def _name(self, element: _Element) -> str:
        if not (name := self._only(element, "name").text):
            raise fault(self.path, element.line, f"<{element.tag}> has an empty <name>; give it a class")
        return class_name(name)

    def _bbox(self, element: _Element) -> tuple[list[float], bool]:
        box = self._only(element, "bndbox")
        x0, y0, x1, y1 = (self._number(self._only(box, tag)) for tag in ("xmin", "ymin", "xmax", "ymax"))
        return [min(x0, x1), min(y0, y1), round(abs(x1 - x0), 9), round(abs(y1 - y0), 9)], x0 > x1 or y0 > y1

    def _is_oriented(self, element: _Element) -> bool:
        """roLabelImg writes <robndbox>, and CVAT an attribute in degrees."""
        attributes = [each for group in element.all("attributes") for each in group.all("attribute")]
        angles = [each for at in attributes if at.text_of("name") == "rotation" for each in at.all("value")]
        return bool(element.all("robndbox")) or any(self._number(angle) % 180 for angle in angles if angle.text)

    def _part(self, element: _Element) -> dict[str, Any]:
        return {"name": element.text_of("name")} | ({"bbox": self._bbox(element)[0]} if element.all("bndbox") else {})

    def _object(self, element: _Element) -> VocObject:
        if self._is_oriented(element):
            raise fault(self.path, element.line, ORIENTED)
        name, (bbox, swapped) = self._name(element), self._bbox(element)
        fields: dict[str, Any] = {"bbox": bbox, "area": bbox[2] * bbox[3], "iscrowd": 0, "difficult": 0}
        others = _Element("", element.line)
        for child in element.children:
            if child.tag in _FLAGS:
                fields[child.tag] = self._flag(child)
            elif child.tag == "pose":
                fields["pose"] = child.text
            elif child.tag == "part":
                fields.setdefault("parts", []).append(self._part(child))
            elif child.tag not in ("name", "bndbox"):
                others.children.append(child)
        return VocObject(name, fields | ({"extra": _plain(others)} if others.children else {}), swapped)

    def class_names(self) -> set[str]:
        return {class_name(each.text_of("name")) for each in self._root.all("object")} - {""}

    def objects(self) -> list[VocObject]:
        others = _Element("", 0, children=[child for child in self._root.children if child.tag != "object"])
        if stray := next((each for each in others.descendants() if each.tag in ("object", "bndbox")), None):
            raise fault(self.path, stray.line, "a box must be in an <object> directly inside <annotation>")
        return [self._object(each) for each in self._root.all("object")]

    def size(self) -> tuple[int | None, int | None]:
        """labelImg writes 0 where it could not read the size."""
        sides = {
            side.tag: round(self._number(side))
            for size in self._root.all("size")
            for side in size.children
            if side.tag in ("width", "height") and side.text
        }
        return sides.get("width") or None, sides.get("height") or None
