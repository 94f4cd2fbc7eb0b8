import json
import unicodedata

import pytest

from gses_stream.convert.folders import read_folders
from gses_stream.errors import DataError


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def classes(source):
    return [each["name"] for each in source.classes]


def labels(source):
    return {record.source: source.classes[record.label]["name"] for record in source.records}


def test_each_folder_is_a_class_whatever_the_files_are_called(tmp_path):
    images = ["cat/a.jpg", "cat/more/10_jpg.rf.ab.JPG", "dog/a.jpg", "dog/un été.png", "dog/" + "n" * 250 + ".webp"]
    litter = ["LICENSE", ".DS_Store", "cat/._a.jpg", "__MACOSX/cat/a.jpg", ".ipynb_checkpoints/a.jpg", "notes/a.txt"]
    source = read_folders(tree(tmp_path, *images, *litter))
    remarks = {"files in the folders that are not named as images, left out: 'notes/a.txt'": 1}
    assert (source.task, source.exif, source.metadata, source.remarks) == ("classification", "displayed", {}, remarks)
    assert source.classes == [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]
    assert labels(source) == {name: name[:3] for name in images}
    assert [record.image_id for record in source.records] == [1, 2, 3, 4, 5]
    for record in source.records:
        assert record.path == tmp_path / record.source
        assert json.loads(bytes(record.image)) == {"id": record.image_id, "file_name": record.source}


def test_linked_folders_are_followed(tmp_path):
    tree(tmp_path, "elsewhere/a.jpg", "pets/dog/b.jpg")
    (tmp_path / "pets/cat").symlink_to(tmp_path / "elsewhere")
    assert labels(read_folders(tmp_path / "pets")) == {"cat/a.jpg": "cat", "dog/b.jpg": "dog"}


@pytest.mark.parametrize(
    ("names", "plain"),
    [(["a.jpg", "b.png"], False), (["images/a.jpg", "images/b.jpg"], False), (["a.jpg", "x/a.jpg", "y/a.jpg"], True)],
)
def test_plain_images_have_no_classes(tmp_path, names, plain):
    source = read_folders(tree(tmp_path, *names), plain=plain)
    assert (source.task, source.classes) == ("images", [])
    assert [(record.source, record.label) for record in source.records] == [(name, None) for name in names]


@pytest.mark.parametrize(
    ("pattern", "train", "val"),
    [
        ("{split}/{name}", "train", "val"),
        ("{split}/{name}", "Training", "Validation"),
        ("{split}/{name}", "train2017", "val2017"),
        ("{split}/{name}", "pets_train", "pets_valid"),
        ("{split}/{split}/{name}", "train", "valid"),
        ("archive/{split}/{name}", "train", "val"),
        ("{split}/images/{name}", "train", "val"),
        ("{name}/{split}", "train", "val"),
    ],
)
def test_splits_are_kept_apart_and_share_their_classes(tmp_path, pattern, train, val):
    def images(split, *names):
        return {pattern.format(split=split, name=name) + "/a.jpg": name for name in names}

    training, validation = images(train, "bee", "cat"), images(val, "ant", "cat")
    tree(tmp_path, *training, *validation)
    first, second = read_folders(tmp_path), read_folders(tmp_path, "val")
    assert (labels(first), first.metadata) == (training, {"split": train})
    assert (labels(second), second.metadata) == (validation, {"split": val})
    assert classes(first) == classes(second) == ["ant", "bee", "cat"]
    assert first.remarks == {"classes that a split lacks, kept for the other splits": 1}


def test_a_split_named_as_the_source_shares_its_classes_too(tmp_path):
    tree(tmp_path, "train/cat/a.jpg", "train/dog/a.jpg", "val/dog/day/a.jpg", "test/unknown/a.jpg")
    source = read_folders(tmp_path / "val", "val")
    assert (classes(source), [record.label for record in source.records]) == (["cat", "dog"], [1])
    assert read_folders(tmp_path, "test").task == "images"


@pytest.mark.parametrize("plain", [False, True])
def test_splits_of_plain_images_do_not_become_classes(tmp_path, plain):
    source = read_folders(tree(tmp_path, "train/a.jpg", "val/b.jpg", "test/c.jpg", "extra/d.jpg"), plain=plain)
    assert (source.task, source.metadata) == ("images", {"split": "train"})
    assert [record.source for record in source.records] == ["train/a.jpg"]
    assert source.remarks == {"images outside the splits' folders, left out": 1}


def test_a_train_can_be_a_class(tmp_path):
    names = ["bullet_train", "bus", "test_tube", "train"]
    source = read_folders(tree(tmp_path, *(f"{name}/a.jpg" for name in names)))
    assert classes(source) == names
    assert source.remarks == {"folders taken for classes, though named like splits: 'train'": 1}


def test_the_folder_of_an_unpacked_archive_is_not_a_class(tmp_path):
    assert classes(read_folders(tree(tmp_path, "pets/cat/a.jpg", "pets/dog/a.jpg"))) == ["cat", "dog"]


def test_accents_from_macos_give_the_same_class(tmp_path):
    tree(tmp_path, "train/café/a.jpg", unicodedata.normalize("NFD", "val/café/a.jpg"))
    assert classes(read_folders(tmp_path, "val")) == ["café"]


def test_a_banner_beside_the_classes_is_counted(tmp_path):
    source = read_folders(tree(tmp_path, "banner.png", "cat/a.jpg", "dog/a.jpg"))
    assert list(labels(source)) == ["cat/a.jpg", "dog/a.jpg"]
    assert source.remarks == {"images beside the class folders, left out (see --plain)": 1}


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        (["a.txt"], None, "holds no images"),
        (["a.jpg", "b.jpg", "thumbs/a.jpg"], None, "2 of the 3 images .* --plain"),
        (["val/a.jpg", "test/a.jpg"], None, "several splits; choose one with --split: test, val"),
        (["train/a.jpg"], "val", "no split 'val'; choose one with --split: train"),
        (["cat/a.jpg"], "val", "no splits; leave out --split"),
    ],
)
def test_refusals(tmp_path, names, split, message):
    with pytest.raises(DataError, match=message):
        read_folders(tree(tmp_path, *names), split)
