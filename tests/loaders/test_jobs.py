"""A job holds several small batches, and never those of two epochs."""

import pytest
from loading import drain, fingerprints

import gses_stream as gs


@pytest.mark.parametrize("world_size", [3, 7])
def test_a_rank_that_ends_evaluation_a_step_early_starts_the_next_pass_afresh(scenes, device, world_size):
    options = {"rank": world_size - 1, "world_size": world_size, "num_threads": 8, "device": device}
    with gs.DetectionLoader(scenes.shards, batch_size=1, train=False, **options) as loader:
        passes = [fingerprints(drain(loader)) for _ in range(3)]
    assert passes[0] == passes[1] == passes[2] and len(passes[0]) == 20 // world_size
