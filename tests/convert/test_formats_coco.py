import json
import unicodedata

import pytest
from test_formats_helpers import annotations, boxes, coco_json, write

from gses_stream.convert.coco import read_coco
from gses_stream.errors import DataError

CATEGORIES = [{"id": 0, "name": "cat"}, {"id": "dog", "name": "dog"}]


def read(root, images, objects=(), files=("a.jpg",)):
    write(root, dict.fromkeys(files, "") | {"labels.json": coco_json(images, CATEGORIES, objects)})
    return read_coco(root / "labels.json")


def named(*names):
    return [{"id": number, "file_name": name} for number, name in enumerate(names)]


def test_ids_of_any_kind_and_one_annotation_id_used_twice(tmp_path):
    images = [{"id": id_, "file_name": f"{name}/a.jpg"} for id_, name in [(0, "x"), (2**40, "y"), ("z-1", "z")]]
    objects = [
        {"id": 5, "image_id": 2**40, "category_id": "dog", "bbox": [1.5, 2, 3, 4]},
        {"id": 5, "image_id": 0, "category_id": 0, "bbox": [5, 6, 7, 8]},
        {"id": "5", "image_id": 0, "category_id": "dog", "bbox": [0, 0, 2, 2]},
        {"image_id": "z-1", "category_id": 0, "bbox": [0, 0, 3, 3]},
    ]
    source = read(tmp_path, images, objects, [image["file_name"] for image in images])
    assert boxes(source) == {
        "x/a.jpg": [("cat", 5, 6, 12, 14), ("dog", 0, 0, 2, 2)],
        "y/a.jpg": [("dog", 1.5, 2, 4.5, 6)],
        "z/a.jpg": [("cat", 0, 0, 3, 3)],
    }
    assert annotations(source.records[0]) == objects[1:3]
    assert [(each.area, each.crowd) for each in source.records[0].objects] == [(56, False), (4, False)]
    assert source.remarks == {"annotations whose id an earlier one has, all kept": 2}


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"width": 30, "height": "20"}, (30, 20)),
        ({"width": 30}, (30, None)),
        ({"width": 0, "height": 20}, (None, 20)),
        ({"width": None}, None),
    ],
)
def test_each_declared_side_is_passed_on(tmp_path, fields, size):
    assert read(tmp_path, [named("a.jpg")[0] | fields]).records[0].declared_size == size


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("été.jpg", unicodedata.normalize("NFD", "été.jpg")),
        ("Photos\\a.jpg", "photos/a.JPG"),
        ("C:\\Users\\me\\train\\a.jpg", "images/a.jpg"),
        ("/nowhere/upload/1/a.jpg", "1/a.jpg"),
    ],
)
def test_names_written_on_another_machine(tmp_path, written, stored):
    source = read(tmp_path, named(written), files=[stored])
    assert [(record.source, record.path) for record in source.records] == [(written, tmp_path / stored)]
    assert source.remarks == {"images found under another spelling or path than their file_name": 1}


@pytest.mark.parametrize("name", ["A.jpg", "/nowhere/a.jpg", "x/a.jpg", "n" * 300 + ".jpg", "a\0.jpg"])
def test_a_missing_image_is_not_replaced_by_a_namesake(tmp_path, name):
    with pytest.raises(DataError, match="1 of 2 images are missing"):
        read(tmp_path, named(name, "a.jpg"))


def test_a_file_named_twice_is_counted(tmp_path):
    source = read(tmp_path, named("a.jpg", "a.jpg"))
    assert (len(source.records), source.remarks) == (2, {"images whose file an earlier one names, all kept": 1})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"annotations": [{"id": 1, "image_id": 0, "caption": "A cat."}]}, "holds captions"),
        ({"annotations": [{"image_id": 0, "segments_info": []}], "categories": CATEGORIES}, "holds panoptic"),
    ],
)
def test_files_of_other_tasks_are_refused(tmp_path, fields, message):
    write(tmp_path, {"a.jpg": "", "labels.json": json.dumps({"images": named("a.jpg")} | fields)})
    with pytest.raises(DataError, match=f"labels.json {message}.*instances or keypoints file"):
        read_coco(tmp_path / "labels.json")
