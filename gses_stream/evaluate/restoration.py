"""PSNR and SSIM, from scikit-image, and any metric of the user's."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from gses_stream import options as checked
from gses_stream.errors import DataError, OptionError
from gses_stream.evaluate.resampling import Weigh
from gses_stream.evaluate.scorer import Outcome, Predict, Scorer, check_finite
from gses_stream.loaders.base import Loader
from gses_stream.loaders.restoration import RestorationLoader
from gses_stream.ops.distorting import Corrupt, Distort
from gses_stream.render.output import Writer
from gses_stream.store.mixture import Mixture
from gses_stream.store.opening import Shards

Metric = Callable[[torch.Tensor, torch.Tensor], Any]  # of one restored image and its target, each [1, C, H, W]
_HIGHEST_PSNR = 100.0  # one perfect image would otherwise make the mean infinite
_SSIM_WINDOW = 11
_FAR_OUT_OF_RANGE = 10


class Measures(NamedTuple):
    """The arguments that only restorers take."""

    metrics: Mapping[str, Metric] | None
    y_channel: bool | None
    crop_border: int | None


def _planes(image: torch.Tensor, y_channel: bool) -> np.ndarray:
    """As in BasicSR, Y is BT.601's from 16 to 235 and is not rounded, and a grey image stays as it is."""
    planes = image[0].cpu().double().numpy()
    return np.asarray(rgb2ycbcr(planes, channel_axis=0)[:1] / 255) if y_channel and len(planes) == 3 else planes


def _psnr(restored: np.ndarray, clean: np.ndarray) -> float:
    with np.errstate(divide="ignore"):
        return min(float(peak_signal_noise_ratio(clean, restored, data_range=1)), _HIGHEST_PSNR)


def _ssim(restored: np.ndarray, clean: np.ndarray) -> float:
    """With the Gaussian window of Wang et al. (2004), which is not scikit-image's default."""
    window = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    return float(structural_similarity(clean, restored, data_range=1, channel_axis=0, **window))


_OWN = {"PSNR": _psnr, "SSIM": _ssim}


class _Padding(RestorationLoader):
    def _check_crops_fit(self, size: int | tuple[int, int]) -> None:
        """Any size will do, since the scores here leave the mirrored pixels out."""
        if any(each.is_shrunk for each in self._data.datasets):  # but their windows are not in the yielded pixels
            super()._check_crops_fit(size)


class _SelfPaired(_Padding):
    """For shards without pairs: the input is the stored image, distorted or as it is."""

    def __init__(self, shards: Shards, corrupt: Distort, **options: Any) -> None:
        super().__init__(shards, distortions=["contrast"], **options)  # it insists on one
        self._degrading, self._is_clean = corrupt, not isinstance(corrupt, Corrupt)

    def _next_batch(self) -> Any:
        degraded, clean, *fields = super()._next_batch()
        return clean.clone() if self._is_clean else degraded, clean, *fields


class RestorationScorer(Scorer):
    _LOADER = _Padding
    _BATCH_SIZE = 1

    def __init__(
        self,
        model: torch.nn.Module,
        shards: Shards,
        data: Mixture,
        predict: Predict | None,
        options: dict[str, Any],
        measures: Measures,
    ) -> None:
        super().__init__(model, shards, data, predict, options)
        if refused := [name for name in ("augment", "format") if name in options]:
            raise OptionError(
                f"a restorer's score takes no {refused[0]}=; degrade= makes its input, and predict= calls it"
            )
        metrics = {} if measures.metrics is None else measures.metrics
        if not isinstance(metrics, Mapping) or not all(
            isinstance(name, str) and name not in _OWN and callable(each) for name, each in metrics.items()
        ):
            raise OptionError(f"metrics must map names other than PSNR and SSIM to functions, not {metrics!r}")
        self._metrics, self._y_channel = dict(metrics), checked.flag("y_channel", measures.y_channel)
        self._border = checked.whole("crop_border", measures.crop_border, 0)
        self._distortion_is_input = False
        self._writer = Writer.of(output := options.get("output"), "float32", False, None)
        if output and self._writer.dtype != "uint8":  # a half would round the target, so only the model gets those
            self._options["output"] = dataclasses.replace(output, dtype="float32")

    def expect_distortions(self) -> None:
        self._distortion_is_input = self._data.task != "pairs" and not self._options.get("degrade")

    def open(self, corrupt: Distort | None, rank: int = 0, world_size: int = 1) -> Loader[Any]:
        if not self._distortion_is_input:
            return super().open(corrupt, rank, world_size)
        return _SelfPaired(self._shards, corrupt or Distort(), rank=rank, world_size=world_size, **self._options)

    def settings(self) -> dict[str, Any]:
        own = {name: each for name, each in super().settings().items() if name not in ("distortions", "severities")}
        own |= {"output": repr(self._writer)} if "output" in own else {}
        return own | {"y_channel": self._y_channel, "crop_border": self._border}

    def metrics(self) -> list[str]:
        return [*_OWN, *self._metrics]

    def _shares(self, images: torch.Tensor) -> torch.Tensor:
        """Undoes `output`."""
        if images.dtype == torch.uint8:
            return images / 255
        shares = images.float()
        mean, std = shares.new_tensor([self._writer.mean, self._writer.std])[:, : images.shape[1], None, None]
        return torch.addcmul(mean, shares, std)

    def _as_in_a_file(self, images: torch.Tensor) -> torch.Tensor:
        peak: int = 2**self._data.bits - 1
        return (images.clamp(0, 1) * peak).round() / peak

    def _restore(self, degraded: torch.Tensor, clean: torch.Tensor, fields: list[Any], source: str) -> torch.Tensor:
        degraded, clean = (each.to(getattr(torch, self._writer.dtype)) for each in (degraded, clean))
        restored = self._predict(self._model, (degraded, clean, *fields)) if self._predict else self._model(degraded)
        remedy = "pass predict=, a function of the model and the batch that returns images like the targets"
        if not isinstance(restored, torch.Tensor) or restored.shape != clean.shape:
            found = tuple(restored.shape) if isinstance(restored, torch.Tensor) else f"a {type(restored).__name__}"
            raise OptionError(f"the model returned {found} for targets of the shape {tuple(clean.shape)}; {remedy}")
        check_finite(restored, source)
        shares = self._shares(restored.to(clean.device))
        if not (restored.is_floating_point() or restored.dtype == clean.dtype) or shares.mean() > _FAR_OUT_OF_RANGE:
            raise OptionError(f"the model's output for {source!r} is not floats from 0 to 1; {remedy}")
        return shares

    def _measured(self, restored: torch.Tensor, clean: torch.Tensor, source: str) -> list[float]:
        height, width, border = *clean.shape[2:], self._border
        if min(height, width) - 2 * border < _SSIM_WINDOW:
            within = f" within crop_border={border}" if border else ""
            raise DataError(f"SSIM needs {_SSIM_WINDOW} pixels a side{within}, and {source!r} has fewer")
        pair = [
            self._as_in_a_file(each[..., border : height - border, border : width - border])
            for each in (restored, clean)
        ]
        planes = [_planes(each, self._y_channel) for each in pair]
        values = [*(own(*planes) for own in _OWN.values()), *(float(each(*pair)) for each in self._metrics.values())]
        if not np.isfinite(values).all():
            raise DataError(f"{source!r} scores {dict(zip(self.metrics(), values, strict=True))}")
        return values

    def _findings(self, loader: RestorationLoader, batches: Iterable[Any]) -> list[list[float]]:
        values = []
        for degraded, clean, *fields in batches:
            restored, clean = self._restore(degraded, clean, fields, loader.last_samples[0].source), self._shares(clean)
            for place, sample in enumerate(loader.last_samples):
                _, _, height, width = sample.window  # an image smaller than `size` was padded beyond this
                own = place, None, slice(None), slice(height), slice(width)
                values.append(self._measured(restored[own], clean[own], sample.source))
        return values

    def _outcome(self, findings: list[list[float]], weigh: Weigh) -> Outcome:
        return self._means(np.array(findings), weigh, np.zeros(0))
