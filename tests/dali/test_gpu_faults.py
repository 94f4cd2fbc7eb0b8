"""The nodes on a GPU, and what goes wrong on one, with the host standing in for it."""

import gc
import sys
import weakref

import cupy
import numpy as np
import pytest
import torch
from host_cuda import DALIS_STREAM, CupyPool
from loading import drain
from nvidia.dali import fn, pipeline_def
from pinned import CASES, degraded, picture

import gses_stream as gs
from gses_stream.dali import lifetime
from gses_stream.kernels import gpu
from gses_stream.kernels.launches import Launches

SIZES = [(20 + 2 * (number % 5), 30 - 2 * (number % 7)) for number in range(40)]
IMAGES = [picture(*size, number % 9) for number, size in enumerate(SIZES)]
DEEP = [picture(*size, number % 9, np.uint16) for number, size in enumerate(SIZES)]
OUT_OF_MEMORY = [
    "Can't allocate 2147483648 bytes on device 0.",
    "CUDA allocation failed",
    "nvImageCodec failure: '#5'",
    "Failed to decode sample #1",
]


def pipeline_of(node, batches, device_id, **options):
    @pipeline_def(batch_size=len(batches[0]), num_threads=2, device_id=device_id, prefetch_queue_depth=1)
    def define():
        inputs = [fn.external_source([each], cycle=True) for each in batches]
        return node(*(inputs if device_id is None else [each.gpu() for each in inputs]), seed=1, **options)

    return define()


def run(node, batches, device_id, **options):
    (images,) = pipeline_of(node, batches, device_id, **options).run()
    return [np.array(each) for each in images.as_cpu()]


@pytest.mark.parametrize(
    ("name", "batches", "options"),
    [
        ("gses", [IMAGES], {"p": 0.9}),
        ("gses", [[each[..., :1].copy() for each in IMAGES]], {}),
        ("copy_blend", [[degraded(each) for each in IMAGES], IMAGES], {"side": (0.2, 0.6)}),
        ("copy_blend", [[degraded(each, 2) for each in DEEP], DEEP], {"side": (0.2, 0.6), "shape": "ellipse"}),
    ],
    ids=["gses", "grey", "copy_blend", "16 bits at half the size"],
)
def test_a_node_on_a_gpu_equals_the_cpus(name, batches, options, any_gpu):
    actual, expected = (run(getattr(gs.dali, name), batches, device_id, **options) for device_id in (0, None))
    assert any((each != before).any() for each, before in zip(actual, batches[0], strict=True))
    for own, other in zip(actual, expected, strict=True):
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        assert np.abs(own.astype(int) - other).max() <= 1


def test_a_node_works_on_dalis_stream_and_gpu_and_waits_for_nothing(host_cuda):
    for _ in range(2):  # the first uploads the constants
        host_cuda.calls.clear()
        run(gs.dali.gses, [IMAGES], 1, p=1)
    work = host_cuda.of("launch", "upload", "allocation")
    assert {(call.device, call.stream) for call in work} == {(1, DALIS_STREAM)}
    assert [len(host_cuda.of(kind)) for kind in ("allocation", "upload", "synchronisation")] == [2, 1, 0]


def test_an_exception_in_a_node_leaves_dalis_stream_alone(host_cuda, monkeypatch):
    monkeypatch.setattr(Launches, "pack", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(gs.dali.gses, [IMAGES], 0, p=1)
    gc.collect()
    assert DALIS_STREAM in {call.stream for call in host_cuda.of("allocation")}
    assert DALIS_STREAM not in {call.stream for call in host_cuda.of("stream's end")}
    assert not any(thread.cupy_streams for thread in host_cuda.threads.values())


def test_cupy_itself_never_destroys_a_borrowed_stream(monkeypatch):
    """Without a driver, trying would raise in the finaliser."""
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", errors.append)
    stream = gpu.borrowed_stream(DALIS_STREAM)
    assert stream.ptr == DALIS_STREAM
    del stream
    gc.collect()
    assert not errors


def test_a_nodes_scratch_reclaims_torchs_cache_and_goes_with_its_pipeline(host_cuda):
    pipeline = pipeline_of(gs.dali.copy_blend, [IMAGES, IMAGES], 0)
    host_cuda.is_full = True
    pipeline.run()
    assert len(host_cuda.of("emptying")) == 1
    (pool,) = {weakref.ref(call.detail) for call in host_cuda.of("allocation")}
    assert isinstance(pool(), CupyPool)
    lifetime.shut_down(pipeline)
    host_cuda.calls.clear()
    del pipeline
    gc.collect()
    assert pool() is None


def test_a_call_on_cupys_array_reclaims_torchs_cache_once(host_cuda, monkeypatch):
    image = cupy.asarray(IMAGES[0])
    host_cuda.is_full = True
    gs.Flip(p=1)(image, seed=0)
    assert len(host_cuda.of("emptying")) == 1
    host_cuda.is_full = True
    monkeypatch.setattr("torch.cuda.empty_cache", lambda: None)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        gs.Flip(p=1)(image, seed=0)


def open_forgiving(device):
    case = CASES["detection-plain"]
    return type(case)(case.loader, case.data, case.options | {"max_bad_samples": 3}).open(device)


def assert_nothing_was_replaced(loader):
    """Once the fault is gone, the epoch is the one that it would have been."""
    assert loader.bad_samples == []
    with open_forgiving("cpu") as sound:
        assert [record for record, *_ in drain(loader)] == [record for record, *_ in drain(sound)]


@pytest.mark.parametrize("text", OUT_OF_MEMORY)
def test_a_decoder_that_is_out_of_memory_is_not_blamed_on_an_image(text, host_cuda):
    host_cuda.decoder_error = text
    with open_forgiving("cuda") as loader:
        with pytest.raises((RuntimeError, gs.GsesError), match=text) as caught:
            next(iter(loader))
        assert not isinstance(caught.value, gs.DataError)
        assert ".png" not in str(caught.value)
        host_cuda.decoder_error = None
        assert_nothing_was_replaced(loader)


def test_a_renderer_that_is_out_of_memory_is_not_blamed_on_an_image(host_cuda, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with open_forgiving("cuda") as loader:
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr("gses_stream.kernels.torch_gpu.TorchGpu.allocate", refuse)
            next(iter(loader))
        assert_nothing_was_replaced(loader)
