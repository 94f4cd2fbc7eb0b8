"""Loads timm's and transformers' models, from a folder or from the Hugging Face Hub. No code of theirs is run."""

import functools
import inspect
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gses_stream import options, recipes
from gses_stream.errors import DataError, OptionError, from_extra
from gses_stream.evaluate import hugging_face, resizing
from gses_stream.evaluate.saved import processors
from gses_stream.evaluate.saved.model import Classes, Options, SavedModel, is_imagenet, reading
from gses_stream.render.output import Output

CONFIG = "config.json"
_log = logging.getLogger(__name__)
_installed = functools.partial(from_extra, "transformers", "a library that this model needs")


def full_name(name: str) -> str | None:
    """On the Hub. A name without an owner must be one of timm's."""
    if "/" in name:
        return name
    with from_extra("transformers", f"{name} does not exist, and timm, which may know it as a name,"):
        import timm

    known = {*timm.list_pretrained(), *timm.list_models(pretrained=False)}
    config = timm.models.get_pretrained_cfg(name) if name in known else None
    return config.hf_hub_id if config else None


def _config(source: Path | str) -> dict[str, Any]:
    if isinstance(source, Path):
        with reading(source / CONFIG, "JSON"):
            return dict(json.loads((source / CONFIG).read_bytes()))
    with _installed():
        from huggingface_hub import hf_hub_download

    _log.warning("%s is taken as a name on the Hugging Face Hub, and not as a path", source)
    with reading(f"{source} is no path here, and", "a model on the Hub"):
        return _config(Path(hf_hub_download(source, CONFIG)).parent)


def _imagenet() -> Classes:
    with _installed():
        from timm.data.imagenet_info import ImageNetInfo

    info: Any = ImageNetInfo()
    return Classes(dict(enumerate(info.label_descriptions())), info.label_names())


def _classes(names: dict[int, str]) -> Classes:
    imagenet = _imagenet()
    if list(names.values()) == imagenet.synsets:
        return imagenet
    return Classes(names, imagenet.synsets if is_imagenet(names) else ())


def _timm(source: Path | str, given: Options) -> SavedModel:
    with _installed():
        import timm

    with reading(source, "a timm model"):
        model: Any = timm.create_model(f"{'local-dir' if isinstance(source, Path) else 'hf-hub'}:{source}", True)
    config, own = model.pretrained_cfg, recipes.timm(model, train=False)
    size = options.short_size("size", options.size("size", given.get("size", own["size"])))
    if config.get("fixed_input_size") and size != own["size"]:
        raise OptionError(f"{source} takes only images of the size {own['size']}, so leave size= out")
    if names := config.get("label_names"):
        labelled = names.items() if isinstance(names, dict) else enumerate(names)
        classes = _classes({int(label): str(name) for label, name in labelled})
    else:  # as timm itself assumes
        classes = _imagenet() if model.num_classes == 1000 else Classes.unnamed(range(model.num_classes))
    return SavedModel(model, "classification", own | given, lambda model, batch: model(batch[0]), classes)


def _classify(model: Any, batch: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(model(pixel_values=batch[0]).logits)
    except ValueError as error:  # a vision transformer takes only one size
        raise OptionError(f"the model refused its input, which size= sets: {error}") from error


def _detecting(processor: Any, resizes: bool) -> Callable[[Any, Any], Any]:
    """The loader has resized the images, so all that is left of the processor's resize is its rounding."""

    def detect(model: Any, images: list[torch.Tensor]) -> Any:
        inputs = processor(images=images, return_tensors="pt", input_data_format="channels_first", do_resize=resizes)
        sizes = [image.shape[1:] for image in images]
        return processor.post_process_object_detection(model(**inputs.to(model.device)), 0, sizes)

    def predict(model: Any, batch: Any) -> Any:
        if "pixel_mask" in inspect.signature(model.forward).parameters:
            return detect(model, list(batch[0]))
        return [detect(model, [image])[0] for image in batch[0]]  # it would take padding for part of an image

    return predict


def _transformers(source: Path | str, config: dict[str, Any], given: Options) -> SavedModel:
    with _installed():
        from transformers import AutoImageProcessor, AutoModelForImageClassification, AutoModelForObjectDetection

    kind = " ".join(config.get("architectures") or ["a model of an unnamed kind"])
    if not (detects := "ForObjectDetection" in kind) and "ForImageClassification" not in kind:
        raise OptionError(f"{source} is {kind}, and only transformers' image classifiers and detectors are loaded")
    if isinstance(source, Path) and not any(source.glob("*processor_config.json")):
        raise DataError(
            f"{source} does not say how images are prepared for its model; call save_pretrained on the model's "
            "image processor too"
        )
    loader = AutoModelForObjectDetection if detects else AutoModelForImageClassification
    with reading(source, "a transformers model"):
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        model, report = loader.from_pretrained(
            source, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    if report["missing_keys"]:  # they would be random
        raise DataError(f"{source} lacks weights of its model, such as {min(report['missing_keys'])}")
    classes = _classes(hugging_face.class_names(model))
    if not detects:
        own = processors.classifiers_options(processor)
        return SavedModel(model, "classification", own | given, _classify, classes)
    own, rest = {"format": "torchvision", "output": Output(dtype="uint8")}, dict(given)
    if "output" in given or "format" in given:
        raise OptionError(f"the image processor of {source} prepares its input, so leave output= and format= out")
    size = rest.pop("size", None)
    if not resizing.leaves_size_open(rest):
        if size:
            raise OptionError("this model is resized by size= or by augment=, so give only one of them")
        return SavedModel(model, "detection", own | rest, _detecting(processor, resizes=False), classes)
    own |= rest | {"augment": [*resizing.operators(rest), *processors.detectors_resize(processor, size)]}
    return SavedModel(model, "detection", own, _detecting(processor, processor.do_resize and not size), classes)


def load(source: Path | str, given: Options) -> SavedModel:
    """From a folder, or by a name."""
    config = _config(source)
    return _timm(source, given) if "architecture" in config else _transformers(source, config, given)
