"""The tutorials' own commands and programs run, on small stand-ins that are laid out as their downloads are."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gses_stream as gs

ROOT = Path(__file__).parents[1]
CIFAR = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def bccd(folder, photo):
    root = folder / "BCCD_Dataset/BCCD"
    for each in ("Annotations", "ImageSets/Main"):
        (root / each).mkdir(parents=True)
    for number in range(10):
        save(photo[10 * number :][:48, :64], root / f"JPEGImages/BloodImage_{number}.jpg")
        objects = (
            f"<object><name>{name}</name><bndbox><xmin>{left}</xmin><ymin>9</ymin>"
            f"<xmax>{left + 16}</xmax><ymax>30</ymax></bndbox></object>"
            for name, left in {"RBC": 2, "WBC": 22, "Platelets": 42}.items()
        )
        (root / f"Annotations/BloodImage_{number}.xml").write_text(f"<annotation>{''.join(objects)}</annotation>")
    for split, numbers in {"trainval": range(8), "train": range(6), "val": (6, 7), "test": (8, 9)}.items():
        (root / f"ImageSets/Main/{split}.txt").write_text("".join(f"BloodImage_{number}\n" for number in numbers))


def coco_and_set5(folder, photo):
    for number in range(8):
        save(photo[20 * number :][:80, :96], folder / f"tiny_coco_dataset/tiny_coco/train2017/{number:012}.jpg")
    for left, name in enumerate(["baby", "bird"]):
        clean = photo[:48, 100 * left :][:, :48]
        save(clean, folder / f"SwinIR/testsets/Set5/HR/{name}.png")
        save(clean[::2, ::2], folder / f"SwinIR/testsets/Set5/LR_bicubic/X2/{name}x2.png")


def cifar(folder, photo):
    for split, count in {"train": 13, "test": 1}.items():
        for label, number in np.ndindex(len(CIFAR), count):
            pixels = photo[20 * label :, 20 * number + count :][:32, :32]
            save(pixels, folder / f"CIFAR-10-images/{split}/{CIFAR[label]}/{number:04}.jpg")
    (folder / "CIFAR-10-images/README.md").write_text("CIFAR-10 images")


DOWNLOADS = {"detector": bccd, "restorer": coco_and_set5, "classifier": cifar}


def row_titles(text):
    return {title.strip() for title in re.findall(r"^\| ([a-zA-Z][^|]*)\|", text, re.MULTILINE)}


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("docs/tutorials/*.md")))
def test_the_tutorial_ends_with_a_scored_model(name, photo, tmp_path):
    page, folder = ROOT / f"docs/tutorials/{name}.md", tmp_path / "tutorial"
    (tmp_path / "pipelines").symlink_to(ROOT / "pipelines")
    DOWNLOADS[name](folder, photo)
    command = [sys.executable, ROOT / "tests/support/follow_tutorial.py", page]
    printed = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    text = page.read_text()
    runs = [gs.Robustness.load(folder / each) for each in re.findall(r"--out (scores/[\w-]+)", text)]
    assert runs
    assert all(run.clean and not run.missing for run in runs)
    quoted = "".join(re.findall(r"```text\n(.*?)```", text, re.DOTALL))
    assert (
        {"clean"} < row_titles(quoted) - set(CIFAR) <= row_titles(printed)
    )  # which classes lose most depends on the data
