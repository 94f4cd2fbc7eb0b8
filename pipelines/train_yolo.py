"""Train a YOLO model with GSES, under Ultralytics' trainer. Ultralytics is under the AGPL.

    python pipelines/train_yolo.py shards/train shards/val --model yolo11n.pt epochs=100 device=0,1

Settings are Ultralytics' own. To carry on from a run's last epoch, pass its weights/last.pt and resume=True.
It then distorts the images as that run did.
"""

import argparse
import sys
from pathlib import Path

import yaml
from ultralytics import YOLO
from ultralytics.utils import RANK

import gses_stream as gs
from gses_stream.trainers.ultralytics import trainer_for

RECORD = "augment.txt"  # in the run's folder, since Ultralytics' checkpoints hold only its own settings


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="the training shards")
    parser.add_argument("val", type=Path, help="the validation shards")
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--model", default="yolo11n.pt", help="weights, or a YAML to start from scratch")
    parser.add_argument("--augment", choices=("gses", "distort", "none"), help="how to distort images (default: gses)")
    given = parser.parse_intermixed_args()
    if not all("=" in each for each in given.settings):
        parser.error("a setting has the form NAME=VALUE")
    if any(each.startswith(("model=", "task=", "mode=")) for each in given.settings):
        parser.error("--model sets the model and its task, and the mode is training")
    if RANK == -1 and gs.launch().world_size > 1:
        parser.error("each task would train a model of its own; start one, and name its GPUs as in device=0,1")
    return given


def main(given: argparse.Namespace) -> None:
    settings = {name: yaml.safe_load(value) for name, value in (each.split("=", 1) for each in given.settings)}
    distorting: dict[str, list[gs.Operator]] = {"gses": [gs.GSES()], "distort": [gs.Distort()], "none": []}
    resume = settings.get("resume")
    record = Path(resume if isinstance(resume, str) else given.model).absolute().parent.parent / RECORD
    earlier = record.read_text().strip() if resume and record.exists() else None
    augment = given.augment or earlier or "gses"
    if earlier not in (None, augment):
        sys.exit(f"this run was started with --augment {earlier}, so it cannot carry on with {augment}")
    model = YOLO(given.model)
    model.add_callback("on_model_save", lambda trainer: (trainer.save_dir / RECORD).write_text(f"{augment}\n"))
    model.train(trainer=trainer_for(model, given.train, given.val, augment=distorting[augment]), **settings)


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except gs.GsesError as error:
        sys.exit(f"error: {error}")
