"""Real torchrun processes with DistributedDataParallel."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import ddp_job
import pytest
import torch
from scenes import Scenes
from servers import Site

import gses_stream as gs

ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return Scenes.random(tmp_path_factory.mktemp("cluster"), count=18).convert("--shard-mb", "0.02")


def torchrun(nodes, local, shards, out, fatal_step=0):
    """Each node's exit status."""
    out.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={local}"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    job = [Path(ddp_job.__file__), shards, out, str(fatal_step)]
    jobs = [
        subprocess.Popen([*launch, *loopback, f"--node-rank={node}", *job], env=ENVIRONMENT) for node in range(nodes)
    ]
    try:
        return [each.wait(300) for each in jobs]
    finally:
        for each in jobs:
            each.terminate()


def assert_as_one_process(scenes, out, ranks, remote=None):
    options = {"batch_size": ddp_job.GLOBAL_BATCH, "size": 32, "augment": ddp_job.AUGMENT, "device": "cpu"}
    with gs.DetectionLoader(scenes.shards, remote=remote, **options) as loader:
        alone = [sorted(ddp_job.fingerprints(loader, images), key=str) for _ in range(2) for images, _ in loader]
    assert torch.load(out / "checkpoint.pt")["steps"] == alone
    reports = [json.loads((out / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    assert {report["length"] for report in reports} == {len(alone) // 2} == {4}
    assert sorted(source for report in reports for source in report["val"]) == sorted(scenes.pixels)


def test_a_job_killed_in_mid_epoch_ends_with_the_same_weights(scenes, tmp_path):
    assert torchrun(1, 2, scenes.shards, tmp_path / "unbroken") == [0]
    assert_as_one_process(scenes, tmp_path / "unbroken", ranks=2)
    assert torchrun(1, 2, scenes.shards, tmp_path / "broken", fatal_step=3) != [0]
    assert len(torch.load(tmp_path / "broken/checkpoint.pt")["steps"]) == 2
    assert torchrun(1, 2, scenes.shards, tmp_path / "broken") == [0]
    unbroken, resumed = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("unbroken", "broken"))
    assert all(torch.equal(weights, resumed["model"][name]) for name, weights in unbroken["model"].items())
    assert unbroken["steps"] == resumed["steps"]


def test_two_nodes_of_two_ranks_stream_from_a_server(scenes, tmp_path):
    site = Site(scenes.shards)
    try:
        assert torchrun(2, 2, site.url, tmp_path) == [0, 0]
    finally:
        site.close()
    assert_as_one_process(scenes, tmp_path, ranks=4, remote=gs.Remote(streams=2))
    assert max(map(site.shard_requests().count, site.shard_requests())) == 2  # once for each node
