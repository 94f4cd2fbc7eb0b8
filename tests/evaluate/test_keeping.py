"""`gs.robustness` decodes an image once where it has room, and that changes no pixel."""

import pytest
import torch

import gses_stream as gs
from gses_stream import cores
from gses_stream.evaluate import keeping
from gses_stream.loaders import launchers, memory_cache
from gses_stream.loaders.fetching import Fetch

CELLS = {"distortions": ["gaussian_noise", "pixelate"], "severities": [2], "progress": False, "batch_size": 3}


@pytest.fixture
def decoded(monkeypatch):
    """The samples whose files go to a decoder."""
    samples, upright = [], Fetch._upright
    monkeypatch.setattr(Fetch, "_upright", lambda own, *rest: samples.extend(rest[0].sample) or upright(own, *rest))
    return samples


def inputs(shards, **options):
    def predict(_, batch):
        seen.extend(image.clone() for image in batch[0])
        return [torch.zeros(0, 6)] * len(batch[0]) if isinstance(batch[0], list) else batch[0]

    seen = []
    gs.robustness(torch.nn.Identity(), shards, predict=predict, **CELLS | options)
    return seen


@pytest.mark.parametrize("options", [{"size": 64}, {"task": "restoration", "size": 24}], ids=["letterbox", "crops"])
def test_each_image_is_decoded_once_or_else_once_a_pass(scenes, decoded, monkeypatch, options, device):
    count, options = len(scenes.pixels), options | {"device": device}
    expected = inputs(scenes.shards, memory_cache_gb=0, **options)
    assert sorted(decoded) == sorted([*range(count)] * 3)
    decoded.clear()
    torch.testing.assert_close(inputs(scenes.shards, **options), expected, rtol=0, atol=0)
    assert sorted(decoded) == [*range(count)]
    decoded.clear()
    monkeypatch.setattr(keeping, "free_bytes", lambda _: sum(each.nbytes for each in scenes.pixels.values()))
    torch.testing.assert_close(inputs(scenes.shards, **options), expected, rtol=0, atol=0)
    assert count < len(decoded) < 3 * count


@pytest.mark.parametrize("gigabytes", [-1, "", False])
def test_a_size_that_is_none_is_refused(scenes, gigabytes):
    with pytest.raises(gs.OptionError, match="memory_cache_gb must be a number"):
        inputs(scenes.shards, memory_cache_gb=gigabytes)


@pytest.mark.parametrize(
    ("memberships", "files", "free"),
    [
        ("0::/a", {"a/memory.max": "max\n", "a/memory.current": "700\n"}, 8192),
        (
            "0::/a/b",
            {"a/memory.max": "900", "a/memory.current": "700", "a/memory.stat": "file 9\ninactive_file 40"},
            240,
        ),
        ("0::/", {"memory.max": "900", "memory.high": "600", "memory.current": "700"}, 0),
        ("2:cpu:/\n1:memory:/a", {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "100"}, 800),
    ],
)
def test_free_memory_is_within_a_cgroups_limit_and_shared_by_a_nodes_ranks(
    tmp_path, monkeypatch, memberships, files, free
):
    for name, text in (files | {"memberships": memberships, "meminfo": "MemFree: 1 kB\nMemAvailable:  8 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, path in {"_CGROUPS": "", "_MEMBERSHIPS": "memberships", "_MEMORY": "meminfo"}.items():
        monkeypatch.setattr(cores, name, tmp_path / path)
    monkeypatch.setattr(launchers, "launch", lambda: launchers.Launch(1, 8, 1, 4))
    assert memory_cache.free_bytes(torch.device("cpu")) == free // 4


@pytest.mark.parametrize(("gpus", "share"), [(8, 600), (4, 600), (3, 300), (1, 150)])
def test_ranks_share_a_gpus_memory_only_if_they_outnumber_the_gpus(monkeypatch, gpus, share):
    monkeypatch.setattr(launchers, "launch", lambda: launchers.Launch(1, 8, 1, 4))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (600, 9000))
    assert memory_cache.free_bytes(torch.device("cuda", 0)) == share
