"""The run folders of the programs in pipelines/: how they describe their model, and how it is rebuilt from that."""

import functools
from pathlib import Path
from typing import Any

import msgspec
import torch
import yaml
from torch.nn import functional

from gses_stream import options
from gses_stream.degradations.resizing import Downscale
from gses_stream.errors import DataError, OptionError, from_extra
from gses_stream.evaluate.convention import Convention
from gses_stream.evaluate.saved.model import Classes, Options, SavedModel, reading
from gses_stream.evaluate.saved.unet import UNet
from gses_stream.store.mixture import Mixture

DESCRIPTION, WEIGHTS, BASICSR_WEIGHTS = "model.json", "model.pt", "models/net_g_latest.pth"


class _Description(msgspec.Struct, tag_field="format", forbid_unknown_fields=True, frozen=True):
    def save(self, folder: Path) -> None:
        """Beside the weights, which are a state dict in the file `WEIGHTS`."""
        (draft := folder / f"{DESCRIPTION}.partial").write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        draft.replace(folder / DESCRIPTION)


class Detector(_Description, tag="gses-stream detector 1", frozen=True):
    """One of torchvision's."""

    architecture: str
    classes: list[str] | None = None  # from the label 1 on; None for those of the shards that it is scored on
    from_scratch: bool = False
    keypoints: int | None = None
    size: int | tuple[int, int] | None = None  # of a letterbox that took the place of the model's own resize

    def build(self, class_count: int) -> Any:
        """With ImageNet's weights in its backbone, unless it is trained from scratch."""
        import torchvision  # which is slow, and which other models do not need

        heads = {"num_classes": class_count + 1} | ({"num_keypoints": self.keypoints} if self.keypoints else {})
        backbone = None if self.from_scratch else "DEFAULT"
        return torchvision.models.get_model(self.architecture, **heads, weights_backbone=backbone)

    def rebuilt(self, class_count: int, weights: dict[str, torch.Tensor]) -> Any:
        """A pretrained backbone has other layers, and torchvision makes those only together with a download."""
        from torchvision.ops import FrozenBatchNorm2d

        model = msgspec.structs.replace(self, from_scratch=True).build(class_count)
        if self.architecture.startswith("ssdlite") and not self.from_scratch:
            _widen_tail(model, class_count)
        for name, module in [*model.named_modules()]:
            if isinstance(module, torch.nn.BatchNorm2d) and f"{name}.num_batches_tracked" not in weights:
                model.set_submodule(name, FrozenBatchNorm2d(module.num_features))
        model.load_state_dict(weights)
        return model


def _widen_tail(model: Any, class_count: int) -> None:
    """An SSDLite that starts from scratch has only half of the channels in MobileNetV3's last layers."""
    from torchvision.models import mobilenet_v3_large
    from torchvision.models.detection.ssdlite import SSDLiteFeatureExtractorMobileNet, SSDLiteHead

    norm = functools.partial(torch.nn.BatchNorm2d, eps=model.backbone.extra[0][0][1].eps)
    features, split = mobilenet_v3_large(norm_layer=norm).features, len(model.backbone.features[0]) - 1
    model.backbone = SSDLiteFeatureExtractorMobileNet(features, split, norm).eval()
    channels = [each.shape[1] for each in model.backbone(torch.zeros(1, 3, 32, 32)).values()]
    model.head = SSDLiteHead(channels, model.anchor_generator.num_anchors_per_location(), class_count + 1, norm)


class Restorer(_Description, tag="gses-stream restorer 1", frozen=True):
    """The U-Net, and the pixels that it is scored on."""

    channels: int
    scale: int = 1
    y_channel: bool = False
    crop_border: int = 0


def _weights(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


def _detector(folder: Path, described: Detector, data: Mixture, given: Options) -> SavedModel:
    names = described.classes
    classes = Classes(dict(enumerate(names, 1))) if names else Classes.unnamed(range(1, len(data.classes) + 1))
    with reading(folder / WEIGHTS, f"the {described.architecture} that {DESCRIPTION} describes"):
        model = described.rebuilt(len(classes.names), _weights(folder / WEIGHTS))
    own: Options = {"format": "torchvision"} | ({"size": described.size} if described.size else {}) | given
    if own.get("size"):
        if model.transform.fixed_size:
            raise OptionError(f"{described.architecture} resizes every image to one size, so leave size= out")
        shorter, longer = sorted(options.size("size", own["size"]))
        model.transform.min_size, model.transform.max_size = (shorter,), longer  # so it leaves the letterbox as it is
    return SavedModel(model, "detection", own, lambda model, batch: model(batch[0]), classes)


def _degrading(folder: Path, scale: int, data: Mixture, given: Options) -> Options:
    """A model that enlarges is given clean images scaled down, as in its training."""
    if "labels" in given:
        raise OptionError(f"labels= is for detectors and classifiers, and the model in {folder} is a restorer")
    if data.task == "pairs" and data.scale != scale:
        raise OptionError(f"the model in {folder} has the scale {scale}, and {data.place} has {data.scale}")
    return ({"degrade": [Downscale(scale)]} if data.task != "pairs" and scale > 1 else {}) | given


def load(folder: Path, data: Mixture, given: Options) -> SavedModel:
    with reading(folder / DESCRIPTION, "the description of a model"):
        described = msgspec.json.decode((folder / DESCRIPTION).read_bytes(), type=Detector | Restorer)
    if not (folder / WEIGHTS).exists():
        raise DataError(f"{folder} has no {WEIGHTS} yet; its training saves one")
    if isinstance(described, Detector):
        return _detector(folder, described, data, given)
    with reading(folder / WEIGHTS, f"the U-Net that {DESCRIPTION} describes"):
        (model := UNet(described.channels, described.scale)).load_state_dict(_weights(folder / WEIGHTS))
    convention = Convention(described.y_channel, described.crop_border)
    return SavedModel(
        model, "restoration", _degrading(folder, described.scale, data, given), None, convention=convention
    )


def _in_whole_windows(window: int, scale: int, model: torch.nn.Module, batch: Any) -> Any:
    """SwinIR takes only multiples of its window."""
    height, width = batch[0].shape[2:]
    padded = functional.pad(batch[0], (0, -width % window, 0, -height % window), "reflect")
    return model(padded)[..., : height * scale, : width * scale]


def load_basicsr(folder: Path, data: Mixture, given: Options) -> SavedModel:
    """BasicSR copies the file of options into the experiment's folder, and that describes the run."""
    with from_extra("basicsr", f"{folder} needs BasicSR, which"):
        from basicsr.archs import build_network

    with reading(folder, "an experiment of BasicSR's"):
        if len(files := [*folder.glob("*.y*ml")]) != 1:
            raise DataError(f"{folder} must hold the one YAML file that it was trained with, and has {len(files)}")
        stated, weights = yaml.safe_load(files[0].read_bytes()), _weights(folder / BASICSR_WEIGHTS)
        network, scale = stated["network_g"], stated.get("scale", 1)
        (model := build_network(network)).load_state_dict(weights.get("params_ema") or weights["params"])
        metrics = ((stated.get("val") or {}).get("metrics") or {}).values()
        psnr: dict[str, Any] = next((each for each in metrics if each["type"] == "calculate_psnr"), {})
    predict = functools.partial(_in_whole_windows, network.get("window_size", 1), scale)
    convention = Convention(psnr.get("test_y_channel", False), psnr.get("crop_border", 0))
    return SavedModel(model, "restoration", _degrading(folder, scale, data, given), predict, convention=convention)
