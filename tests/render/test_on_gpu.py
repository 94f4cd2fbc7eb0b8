"""The renderer and direct calls on a GPU equal the CPU's. These need CuPy and torch, but not DALI."""

import functools

import cupy
import numpy as np
import pytest
import torch
from every_kernel import VARIANTS
from workloads import GAINS, WORKLOADS, assert_equal_to_the_cpu, check, rendered

import gses_stream as gs
from gses_stream.kernels.gpu import Gpu
from gses_stream.kernels.torch_gpu import TorchGpu

POLICIES = "hflip", "multiscale", "lsj", "ssd", "ssdlite"
RECIPES = {policy: gs.recipes.torchvision(policy) for policy in POLICIES} | {
    "detr": gs.recipes.detr(),
    "detr-evaluation": gs.recipes.detr(train=False),
    "rt-detr": gs.recipes.rt_detr(size=96),
    "rt-detr-evaluation": gs.recipes.rt_detr(size=96, train=False),
    "yolo": gs.recipes.yolo(size=96),
}
IMAGE = np.random.default_rng(0).integers(0, 256, (37, 45, 3), np.uint8)
LIBRARIES = {
    "cupy": (lambda values: cupy.asarray(values), lambda array: array.get()),
    "torch": (lambda values: torch.from_numpy(values).to("cuda"), lambda tensor: tensor.cpu().numpy()),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_kernel(name, any_gpu):
    """Rows are longer than a block has threads."""
    check(name, TorchGpu(0), 90 if name.startswith(("gses", "version")) else 260)


def test_the_workloads_run_every_variant_of_every_kernel(host_cuda):
    """The block simulator has the same workloads, and the same size."""
    for workload in WORKLOADS.values():
        workload(TorchGpu(0), 6)
    assert {call.detail for call in host_cuda.of("launch")} == VARIANTS.keys()


@pytest.mark.parametrize("name", ["mixed-8", "gses-glass_blur-8", "masks-uint8"])
def test_in_cupys_memory(name, any_gpu):
    check(name, Gpu(0, own_pool=True), 20)


@pytest.mark.parametrize("levels", [np.uint8, np.uint16])
@pytest.mark.parametrize("name", RECIPES)
def test_every_ready_recipe(name, levels, any_gpu):
    workload = functools.partial(rendered, lambda side: RECIPES[name], levels=levels)
    is_tinted = any(isinstance(each, gs.HSVJitter | gs.PhotometricDistort) for each in RECIPES[name])
    assert_equal_to_the_cpu(workload, TorchGpu(0), 60, rare_levels=GAINS["photometric"] if is_tinted else 1)


def test_a_table_with_more_rows_than_the_grid(monkeypatch, any_gpu):
    monkeypatch.setattr("gses_stream.kernels.gpu._BLOCKS_A_LAUNCH", range(8, 8))
    for name in "resized-8", "warped-16", "gses-zoom_blur-8", "pairs-x2-8":
        check(name, TorchGpu(0), 30)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "call",
    [
        functools.partial(gs.GSES(), seed=1),
        functools.partial(gs.Affine(degrees=20), seed=1),
        functools.partial(gs.corrupt, distortion="jpeg_compression", severity=3, seed=1),
        functools.partial(gs.corrupt, distortion="saturate", severity=3, seed=1),  # by way of the host
    ],
    ids=["GSES", "Affine", "jpeg", "held-out"],
)
@pytest.mark.parametrize("view", [np.s_[:], np.s_[3:30, ::2], np.s_[..., 0], np.s_[..., 2:]], ids=str)
def test_a_direct_call(library, call, view, any_gpu):
    send, fetch = LIBRARIES[library]
    image = send(IMAGE)[view]
    result, expected = call(image), call(IMAGE[view])
    assert (type(result), result.device, result.dtype) == (type(image), image.device, image.dtype)
    assert result.is_contiguous() if library == "torch" else result.strides == expected.strides
    assert fetch(result).shape == expected.shape
    assert np.abs(fetch(result).astype(int) - expected).max() <= 1


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("view", [np.s_[:], np.s_[..., 1]], ids=str)
def test_a_direct_call_on_16_bits(library, view, any_gpu):
    (send, fetch), blend = LIBRARIES[library], gs.CopyBlend(p=1, patches=3, side=(0.3, 0.6))
    clean = np.random.default_rng(0).integers(0, 2**16, (36, 44, 3), np.uint16)
    degraded = ~clean[::2, ::2]
    result = fetch(blend(send(degraded)[view], send(clean)[view], seed=1))
    assert result.dtype == np.uint16
    assert np.abs(result.astype(int) - blend(degraded[view], clean[view], seed=1)).max() <= 1
