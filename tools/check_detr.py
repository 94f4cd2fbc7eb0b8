"""Score facebook/detr-resnet-50 through our loader and through its own processor, and compare the two.

    python tools/check_detr.py annotations/instances_val2017.json val2017

It needs the transformers extra, and downloads the model. Only the model is common to the two sides.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert
from transformers import AutoImageProcessor, AutoModelForObjectDetection, TrainingArguments

import gses_stream as gs
from gses_stream.cli.main import main as command
from gses_stream.trainers.hugging_face import Trainer

MODEL = "facebook/detr-resnet-50"
TOLERANCE = 0.5


@torch.inference_mode()
def through_its_processor(model: Any, annotations: Path, images: Path) -> list[float]:
    processor, results = AutoImageProcessor.from_pretrained(MODEL), []
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        truth.dataset.setdefault("info", {})
        for image_id, entry in truth.imgs.items():
            image = Image.open(images / entry["file_name"]).convert("RGB")
            output = model.eval()(**processor(images=image, return_tensors="pt").to(model.device))
            (found,) = processor.post_process_object_detection(output, threshold=0, target_sizes=[image.size[::-1]])
            boxes = box_convert(found["boxes"], "xyxy", "xywh").tolist()
            results += [
                {"image_id": image_id, "category_id": label, "bbox": box, "score": score}
                for box, label, score in zip(boxes, found["labels"].tolist(), found["scores"].tolist(), strict=True)
            ]
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [100 * float(value) for value in evaluation.stats[:2]]


def through_our_loader(model: Any, annotations: Path, images: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        shards = f"{folder}/shards"
        if status := command(["convert", "coco", str(annotations), shards, "--images", str(images)]):
            sys.exit(status)
        labels, recipe = gs.Labels(source_ids=True), gs.recipes.detr(train=False)
        loader = gs.DetectionLoader(shards, batch_size=1, train=False, format="detr", augment=recipe, labels=labels)
        arguments = TrainingArguments(folder, report_to="none", disable_tqdm=True)
        metrics = Trainer(model, arguments, eval_dataset=loader).evaluate()
    return [metrics["eval_mAP"], metrics["eval_mAP50"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path, help="a COCO file with COCO's own categories")
    parser.add_argument("images", type=Path, help="its images' folder")
    given = parser.parse_args()
    model = AutoModelForObjectDetection.from_pretrained(MODEL)
    ours, theirs = (
        side(model, given.annotations, given.images) for side in (through_our_loader, through_its_processor)
    )
    for name, scores in (("our loader", ours), ("its processor", theirs)):
        print(f"{name:>13}: mAP {scores[0]:.2f}, mAP50 {scores[1]:.2f}")
    gap = abs(ours[0] - theirs[0])
    print(f"mAP differs by {gap:.2f} (target {TOLERANCE}: {'met' if gap <= TOLERANCE else 'MISSED'})")
    sys.exit(gap > TOLERANCE)


if __name__ == "__main__":
    main()
