import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

from hypothesis import given, settings
from hypothesis import strategies as st
from test_formats_helpers import ENCODINGS, boxes, coco_json, voc_object, voc_xml, write

from gses_stream.convert.coco import read_coco
from gses_stream.convert.merge import merge
from gses_stream.convert.voc.reader import read_voc
from gses_stream.convert.yolo.reader import read_yolo
from gses_stream.errors import DataError

WIDTH, HEIGHT = SIZE = 640, 427
words = st.text("abAB01é猫&_-.'#", min_size=1, max_size=5)
file_stems = st.builds("{}{}{}".format, st.sampled_from(["x/", "y z/", ""]), st.sampled_from("aé1"), words)
sides = st.lists(st.integers(0, 4 * HEIGHT).map(lambda quarters: quarters / 4), min_size=2, max_size=2).map(sorted)
corners = st.builds(lambda x, y: (x[0], y[0], x[1] + 2, y[1] + 2), sides, sides)
encodings = st.sampled_from([encode for name, encode in ENCODINGS.items() if name != "tabs"])


@st.composite
def scenes(draw):
    classes = draw(st.lists(words, min_size=1, max_size=4, unique=True))
    objects = st.lists(st.builds(lambda name, box: (name, *box), st.sampled_from(classes), corners), max_size=3)
    return classes, draw(st.dictionaries(file_stems, objects, min_size=1, max_size=4))


def as_coco(classes, images):
    entries = [{"id": name, "file_name": f"images/{name}.jpg"} for name in images]
    objects = [
        {"id": 1, "image_id": image, "category_id": 3 * classes.index(name), "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for image, group in images.items()
        for name, x0, y0, x1, y1 in group
    ]
    return {"labels.json": coco_json(entries, [{"id": 3 * n, "name": name} for n, name in enumerate(classes)], objects)}


def as_voc(_, images):
    return {
        f"Annotations/{image}.xml": voc_xml(*(voc_object(escape(name), box) for name, *box in group))
        for image, group in images.items()
    } | {"ImageSets/Main/default.txt": "\n".join(images)}


def label_files(classes, images, coordinates):
    def row(name, *box):
        fractions = [value / SIZE[place % 2] for place, value in enumerate(coordinates(*box))]
        return f"{classes.index(name)} " + " ".join(f"{value:.7f}" for value in fractions)

    return {f"labels/{image}.txt": "\n".join(row(*each) for each in group) for image, group in images.items()}


def as_ultralytics_polygons(classes, images):
    files = label_files(classes, images, lambda x0, y0, x1, y1: (x0, y0, x1, y0, x0, y1))
    return files | {"data.yaml": f"train: images\nnames: {json.dumps(classes, ensure_ascii=False)}\n"}


def as_darknet(classes, images):
    files = label_files(classes, images, lambda x0, y0, x1, y1: ((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0))
    listed = "\n".join(f"/elsewhere/images/{name}.jpg" for name in images)
    return files | {
        "obj.names": "\n".join(classes),
        "train.txt": listed,
        "obj.data": "train=train.txt\nnames=obj.names",
    }


FORMATS = [
    (as_coco, lambda root: read_coco(root / "labels.json")),
    (as_voc, read_voc),
    (as_ultralytics_polygons, read_yolo),
    (as_darknet, read_yolo),
]


def saved(root, scene, files_of, encode=str.encode):
    images = {f"images/{name}.jpg": "" for name in scene[1]}
    return write(root, images | {name: encode(text) for name, text in files_of(*scene).items()})


def by_path(source):
    return dict(zip((record.path for record in source.records), boxes(source, SIZE).values(), strict=True))


def expected(root, scene):
    return {root / f"images/{name}.jpg": group for name, group in scene[1].items()}


@settings(max_examples=60)
@given(scenes(), encodings)
def test_a_scene_reads_back_the_same_from_every_format(scene, encode):
    for files_of, read in FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            root = saved(Path(folder).resolve() / "sets/mine", scene, files_of, encode)
            assert by_path(read(root)) == expected(root, scene)


@settings(max_examples=40)
@given(st.lists(scenes(), min_size=2, max_size=3), st.sampled_from(FORMATS))
def test_a_merge_keeps_every_object_with_its_image_and_class(group, chosen):
    files_of, read = chosen
    with tempfile.TemporaryDirectory() as folder:
        roots = {saved(Path(folder).resolve() / f"sets/{n}", scene, files_of): scene for n, scene in enumerate(group)}
        merged = merge([read(root) for root in roots])
    assert by_path(merged) == {path: found for each in roots.items() for path, found in expected(*each).items()}
    ids = [json.loads(bytes(each.annotation))["id"] for record in merged.records for each in record.objects]
    assert len(set(ids)) == len(ids)


@settings(max_examples=200)
@given(
    st.sampled_from(FORMATS), st.integers(0, 10**6), st.integers(0, 10**6), st.text('\0\n "&*-./0:<=[]{}e', max_size=3)
)
def test_a_damaged_file_gives_a_data_error_or_a_usable_source(chosen, which, where, noise):
    (files_of, read), scene = chosen, (["cat", "dog"], {"a": [("dog", 1, 2, 30, 40)]})
    with tempfile.TemporaryDirectory() as folder:
        root, files = saved(Path(folder) / "sets/mine", scene, files_of), files_of(*scene)
        name, text = list(files.items())[which % len(files)]
        place = where % len(text)
        write(root, {name: text[:place] + noise + text[place + 1 :]})
        with contextlib.suppress(DataError):
            source = read(root)
            for record in source.records:
                assert record.path.is_file()
                assert all(each.label < len(source.classes) for each in record.at_size(*SIZE).objects)


def test_the_readers_import_no_heavy_library():
    program = """
import sys
from gses_stream.convert import api
print(sorted({"torch", "nvidia.dali", "cupy", "numba", "cv2"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
