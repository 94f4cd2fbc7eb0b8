"""Several datasets in one loader, bad samples, leaving a loop early, and `stats`."""

import shutil
import signal
import threading
from collections import Counter

import numpy as np
import pytest
from loading import BOTH, drain, fingerprints, flip_a_bit
from pairs import Pairs, noise
from pairs import drain as drain_pairs
from scenes import let_any_file_through

import gses_stream as gs
from gses_stream.loaders.devices import LoaderCpu
from gses_stream.loaders.stats import Stats
from gses_stream.store.reader import StoredDataset


def boxes_named(folder, names, classes):
    """An image for each name, with one box of that class."""
    examples = [
        gs.Example(noise(8, 8), name=f"{name} {n}", boxes=[[0, 0, 4, 4]], labels=[name]) for n, name in enumerate(names)
    ]
    gs.write_shards(examples, folder, classes=classes)
    return folder


def test_datasets_are_repeated_and_share_one_class_map(tmp_path, device):
    pets = boxes_named(tmp_path / "pets", ["cat", "dog", "dog"], ["cat", "dog"])
    wild = boxes_named(tmp_path / "wild", ["fox", "cat"], ["fox", "owl", "cat"])
    with gs.DetectionLoader({pets: 1, str(wild): 3}, batch_size=4, device=device) as loader:
        samples = drain(loader)
    assert sorted(loader.classes) == ["cat", "dog", "fox", "owl"] and len(set(loader.class_ids)) == 4
    assert loader.classes[:2] == ["cat", "dog"]
    assert Counter(record.source for record, _, _ in samples) == {
        "cat 0": 1,
        "dog 1": 1,
        "dog 2": 1,
        "fox 0": 3,
        "cat 1": 3,
    }
    assert all(
        [loader.classes[label - 1] for label in target["labels"]] == record.source.split()[:1]
        for record, _, target in samples
    )
    with pytest.raises(gs.OptionError, match=r"dataset was '\w+ \+ \w+ x 3' and is now '\w+ \+ \w+'"):
        gs.DetectionLoader([pets, wild], batch_size=4).load_state_dict(loader.state_dict())


def test_pairs_of_both_storages_mix_but_not_of_two_scales(tmp_path):
    first, second = Pairs(tmp_path / "a", [(80, 90)]), Pairs(tmp_path / "b", [(150, 70)], storage="tiles")
    samples = drain_pairs(gs.RestorationLoader({first.shards: 2, second.shards: 2}, batch_size=3, size=16))
    assert len({clean.tobytes() for _, _, clean in samples}) == 4
    assert all((degraded == 255 - clean).all() for _, degraded, clean in samples)
    with pytest.raises(gs.OptionError, match="of one kind"):
        gs.RestorationLoader([first.shards, Pairs(tmp_path / "c", [(8, 8)], 2).shards], batch_size=1)


@pytest.mark.parametrize(("repeats", "message"), [(0, "above 0"), ("2", "above 0"), (10**9, "the limit is")])
def test_bad_repeats_are_refused(scenes, repeats, message):
    with pytest.raises(gs.OptionError, match=message):
        gs.DetectionLoader({scenes.shards: repeats}, batch_size=1)


def test_eight_ranks_share_one_shard_of_three_samples(tmp_path):
    folder = boxes_named(tmp_path, "abc", list("abc"))
    shares = [drain(gs.DetectionLoader(folder, batch_size=2, rank=rank, world_size=8)) for rank in range(8)]
    assert [[record.padding for record, _, _ in share] for share in shares] == [[False]] * 3 + [[True]] * 5
    assert sorted(share[0][0].source for share in shares[:3]) == ["a 0", "b 1", "c 2"]


def test_any_ranks_evaluation_state_is_the_whole_jobs(scenes):
    short = gs.DetectionLoader(scenes.shards, batch_size=3, train=False, rank=2, world_size=3)
    assert len(drain(short, steps=len(short))) == 6
    resumed = gs.DetectionLoader(scenes.shards, batch_size=3, train=False)
    resumed.load_state_dict(short.state_dict())
    assert len(drain(resumed)) == 2
    assert (len(drain(short)), short.epoch) == (6, 1)


@pytest.mark.parametrize("fails", [False, True])
def test_after_leaving_a_loop_early_the_next_pass_has_the_rest(scenes, fails, our_threads):
    with gs.DetectionLoader(scenes.shards, batch_size=4, augment=BOTH) as loader:
        whole = fingerprints(drain(loader))
        loader.set_epoch(0)
        with pytest.raises(ZeroDivisionError if fails else StopIteration):
            for step, _ in enumerate(loader):
                if step:
                    _ = 1 / 0 if fails else next(iter(()))
        assert fingerprints(drain(loader)) == whole[8:]
    assert not our_threads()


@pytest.fixture
def copy(scenes, tmp_path):
    return shutil.copytree(scenes.shards, tmp_path / "copy")


def sources_in(folder, shard):
    loader = gs.DetectionLoader(folder, batch_size=1, max_bad_samples=1)
    return {
        name for _, name in loader._data.names(np.flatnonzero(np.load(folder / "index-samples.npy")["shard"] == shard))
    }


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:600]),
    "stale": lambda path: path.write_bytes(bytes(512) + path.read_bytes()[:-512]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_shard_is_one_error_or_is_replaced_with_the_ranks_in_step(copy, damage, caplog, device):
    lost = sources_in(copy, 1)
    sound = fingerprints(drain(gs.DetectionLoader(copy, batch_size=6, augment=BOTH, device=device)))
    DAMAGE[damage](copy / "shard-000001.tar")
    with pytest.raises(gs.DataError, match=r"'scene\.\d+\.png' from .*shard-000001\.tar"):
        drain(gs.DetectionLoader(copy, batch_size=6, device=device))
    options = {"batch_size": 2, "augment": BOTH, "world_size": 3, "max_bad_samples": len(lost), "device": device}
    loaders = [gs.DetectionLoader(copy, rank=rank, **options) for rank in range(3)]
    together = [sample for samples in zip(*map(drain, loaders), strict=True) for sample in samples]
    assert len(together) == 30 and not lost & {record.source for record, _, _ in together}
    assert fingerprints(together) == [sample for sample in sound if sample[0].source not in lost]
    reported = " ".join(reason for loader in loaders for reason in loader.bad_samples)
    assert all(repr(source) in reported and repr(source) in caplog.text for source in lost)
    with pytest.raises(gs.DataError, match=rf"more than max_bad_samples={len(lost) - 1} .*shard-000001\.tar"):
        drain(gs.DetectionLoader(copy, batch_size=6, max_bad_samples=len(lost) - 1, device=device))


def test_replacements_are_the_same_after_resuming(copy):
    flip_a_bit(copy / "shard-000001.tar", 700)
    options = {"batch_size": 4, "max_bad_samples": 1}
    loader, resumed = gs.DetectionLoader(copy, **options), gs.DetectionLoader(copy, **options)
    drain(loader)
    resumed.load_state_dict(loader.state_dict())
    assert [record for record, _, _ in drain(loader)] == [record for record, _, _ in drain(resumed)]


def test_an_undecodable_image_is_replaced_until_none_is_left(tmp_path, monkeypatch, device):
    let_any_file_through(monkeypatch)
    images = [noise(8, 8), b"junk", noise(8, 8), noise(4, 4), noise(8, 8)]
    gs.write_shards([gs.Example(image) for image in images], tmp_path / "some")
    with gs.ClassificationLoader(
        tmp_path / "some", batch_size=5, train=False, max_bad_samples=2, device=device
    ) as loader:
        assert [len(images) for images, _ in loader] == [5]
    assert [record.padding for record in loader.last_samples] == [False, True, False, True, False]
    assert ["'1' from" in loader.bad_samples[0], "'3' from" in loader.bad_samples[1]] == [True, True]
    gs.write_shards([gs.Example(b"junk")], tmp_path / "none")
    with pytest.raises(gs.DataError, match="could not decode"):
        list(gs.ClassificationLoader(tmp_path / "none", batch_size=1, max_bad_samples=5, device=device))


@pytest.mark.parametrize(
    ("owner", "name", "stage"), [(StoredDataset, "read_members", "reading"), (LoaderCpu, "render", "augmenting")]
)
def test_stats_name_the_stage_that_is_held_up(scenes, monkeypatch, owner, name, stage):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (threading.Event().wait(0.1), function(*args))[1])
    with gs.DetectionLoader(scenes.shards, batch_size=3, device="cpu") as loader:
        for _ in loader:
            pass
    stats = loader.stats(reset=True)
    assert (stats.batches, stats.samples, stats.bottleneck) == (7, 20, stage)
    assert f"mostly for {stage}" in str(stats) and loader.stats() == Stats()


def test_stats_say_when_the_loop_hardly_waits():
    assert Stats(decoding=1, augmenting=0.5, consuming=1.5).waiting_share == 0.5
    assert Stats(decoding=1, augmenting=0.5, consuming=1.5).bottleneck == "decoding"
    assert "keeps up" in str(Stats(decoding=1, consuming=99, starting=50))


@pytest.mark.parametrize("is_mapped", [False, True])
def test_an_index_that_is_written_over_never_gives_wrong_labels(copy, monkeypatch, is_mapped):
    expected = fingerprints(drain(gs.DetectionLoader(copy, batch_size=4)))
    monkeypatch.setattr("gses_stream.store.reader._RESIDENT_INDEX_BYTES", 0 if is_mapped else 10**9)
    loader = gs.DetectionLoader(copy, batch_size=4)
    assert fingerprints(drain(loader)) == expected
    loader.set_epoch(0)
    (copy / "index-objects.npy").write_bytes(b"")
    if is_mapped:
        with pytest.raises(gs.DataError, match=r"index-objects\.npy has been written to"):
            drain(loader)
    else:
        assert fingerprints(drain(loader)) == expected


def test_closing_from_a_signal_handler_loses_no_batch(scenes):
    loader = gs.DetectionLoader(scenes.shards, batch_size=2, augment=BOTH)
    expected = fingerprints(drain(loader))
    loader.set_epoch(0)
    previous = signal.signal(signal.SIGALRM, lambda *_: loader.close())
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.02)
    try:
        assert fingerprints(drain(loader)) == expected
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_datasets_that_mirror_their_keypoints_differently_do_not_mix(tmp_path):
    for name, order in {"a": [0, 1], "b": [1, 0]}.items():
        boxes_named(tmp_path / name, ["cat"], [{"id": 1, "name": "cat", "keypoints": ["0", "1"], "flip_idx": order}])
    with pytest.raises(gs.DataError, match="flip_idx"):
        gs.DetectionLoader([tmp_path / "a", tmp_path / "b"], batch_size=1)
