"""Small batches share a run of the pipeline, and batches share memory. Neither may show."""

import itertools
import sys
import weakref

import numpy as np
import pytest
import torch
from loading import drain, fingerprints
from pairs import noise

import gses_stream as gs
from gses_stream.loaders import feed
from gses_stream.loaders.devices import LoaderCpu


@pytest.mark.parametrize("recipe", [[gs.Flip()], gs.recipes.yolo(size=64, mixup=0.5)], ids=["plain", "mosaic"])
def test_the_number_of_threads_changes_nothing(scenes, recipe):
    def two_epochs(threads):
        options = {"batch_size": 1, "size": 300, "num_threads": threads, "device": "cpu"}
        with gs.DetectionLoader(scenes.shards, augment=[gs.GSES(), *recipe], **options) as loader:
            return fingerprints(drain(loader) + drain(loader))

    assert two_epochs(1) == two_epochs(2) == two_epochs(5)


@pytest.mark.parametrize("bad", [0, 1, 5, 11])
@pytest.mark.parametrize("message", ["could not decode", "not to its indexed size"])
def test_every_batch_before_a_fault_is_delivered(tmp_path, monkeypatch, bad, message):
    pixels = [noise(8, 8) for _ in range(12)]
    gs.write_shards([gs.Example(each, name=str(number)) for number, each in enumerate(pixels)], tmp_path)
    loader = gs.ClassificationLoader(tmp_path, batch_size=1, train=False, num_threads=4, device="cpu")
    read = loader._data.read_members
    wrong = np.frombuffer(b"junk" if "decode" in message else b"P6 1 1 255 abc", np.uint8)

    def spoiled(numbers):
        return [wrong if number == bad else content for number, content in zip(numbers, read(numbers), strict=True)]

    monkeypatch.setattr(loader._data, "read_members", spoiled)
    delivered = []
    with pytest.raises(gs.DataError, match=f"'{bad}'.*{message}"):
        for _ in loader:
            delivered.append(loader.last_samples[0].source)
    assert delivered == [str(number) for number in range(bad)]


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1, 2], lambda x: x.numpy()[1:], torch.from_dlpack])
@pytest.mark.parametrize("name", ["pixel_values", "pixel_mask"])
def test_no_part_of_a_batch_that_is_kept_is_written_again(scenes, name, part):
    with gs.DetectionLoader(scenes.shards, batch_size=2, format="detr", augment=[gs.GSES()], device="cpu") as loader:
        kept = [
            (own := part(batch[name]), torch.as_tensor(own).clone()) for batch in itertools.islice(loader, 0, None, 3)
        ]
        for _ in loader:
            pass
    assert all(torch.equal(torch.as_tensor(own), copy) for own, copy in kept)


def test_a_dropped_batchs_memory_serves_again_until_the_loader_closes(scenes, monkeypatch):
    buffers, allocate = [], LoaderCpu.allocate

    def noting(*arguments):
        memory = allocate(*arguments)
        if not any(each() is memory.base for each in buffers):
            buffers.append(weakref.ref(memory.base))
        return memory

    monkeypatch.setattr(LoaderCpu, "allocate", noting)
    with gs.DetectionLoader(scenes.shards, batch_size=8, size=64, num_threads=1, device="cpu") as loader:
        assert sum(1 for _ in range(40) for _ in loader) == 120
    # A job is an epoch's three batches, and how many jobs are alive at once depends on the threads' timing.
    assert 1 < len(buffers) <= 4 * 3 and not any(each() is not None for each in buffers)


def test_batches_that_nearly_fill_a_job_do_not_share_one(scenes, monkeypatch):
    jobs, job = [], feed.Job
    monkeypatch.setattr(feed, "Job", lambda *arguments: (jobs.append(job(*arguments)), jobs[-1])[1])
    with gs.DetectionLoader(scenes.shards, batch_size=8, size=1024, device="cpu") as loader:  # 100 MB a batch
        assert sum(1 for _ in loader) == 3
    assert {each.step_count for each in jobs} == {1}


def test_memory_that_serves_again_for_masks_is_cleared():
    device = LoaderCpu(1, 2)
    (memory := device.allocate(2**22, zeroed=True)).fill(1)
    address = memory.ctypes.data
    del memory
    again = device.allocate(2**22, zeroed=True)
    assert again.ctypes.data == address and not again.any()


def test_dropping_a_batch_runs_no_python_which_could_swallow_a_ctrl_c():
    device, calls = LoaderCpu(1, 2), []
    memory = device.allocate(1000)
    address = memory.ctypes.data
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    del memory
    sys.setprofile(None)
    assert not calls
    assert device.allocate(1000).ctypes.data == address
