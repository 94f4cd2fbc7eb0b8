"""Writes small datasets for the readers' tests, and tests the name matching that all readers share."""

import json
import unicodedata

import pytest

from gses_stream.convert.finder import Finder, tails
from gses_stream.convert.splits import split_names

ENCODINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "padded": lambda text: (text.replace("\n", "  \n") + "\n\n").encode(),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def write(root, files):
    """Readers never open an image, so an empty file stands for one."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def voc_object(name="cat", box=(1, 2, 11, 22), more=""):
    corners = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(["xmin", "ymin", "xmax", "ymax"], box, strict=True)
    )
    return f"<object><name>{name}</name>{more}<bndbox>{corners}</bndbox></object>"


def voc_xml(*objects, head=""):
    return "\n".join([f"<annotation>{head}", *objects, "</annotation>\n"])


def coco_json(images, categories, annotations):
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


def class_names(source):
    return [each["name"] for each in source.classes]


def annotations(record):
    return [json.loads(bytes(each.annotation)) for each in record.objects]


def boxes(source, size=(100, 200)):
    """Each image's classes and corners, after a check that its COCO entries say the same."""
    found = {}
    for record in (each.at_size(*size) for each in source.records):
        assert json.loads(bytes(record.image))["id"] == record.image_id
        for each, fields in zip(record.objects, annotations(record), strict=True):
            left, top, width, height = fields["bbox"]
            assert (fields["image_id"], fields["category_id"]) == (record.image_id, source.classes[each.label]["id"])
            assert each.box == pytest.approx((left, top, left + width, top + height))
        found[record.source] = [
            (source.classes[each.label]["name"], *(round(side, 2) for side in each.box)) for each in record.objects
        ]
    assert len({str(record.image_id) for record in source.records}) == len(found) == len(source.records)
    return found


def test_a_name_is_found_in_another_case_or_accent_form_only_if_one_file_fits(tmp_path):
    decomposed = unicodedata.normalize("NFD", "Été/a.JPG")
    write(tmp_path, {decomposed: "", "b.jpg": "", "B.jpg": ""})
    find = Finder().file
    assert find(tmp_path / "été/A.jpg") == tmp_path / decomposed
    assert find(tmp_path / "B.jpg") == tmp_path / "B.jpg"
    assert [find(tmp_path / name) for name in ["b.JPG", "n" * 300, "a\0.jpg", "b.jpg/c.jpg"]] == [None] * 4


def test_a_foreign_path_loses_its_first_folders_but_never_its_split():
    assert tails("C:\\set\\valid\\images") == ["C:/set/valid/images", "set/valid/images", "valid/images"]


def test_names_of_splits():
    splits = ["DIV2K_train_HR", "DIV2K_valid_HR", "TestSet", "Training", "trainval", "val2017"]
    assert split_names([*splits, "test_tube", "train_station", "valley", "contest"]) == splits
