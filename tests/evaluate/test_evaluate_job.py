"""Scoring under real torchrun. Run as a program, this file is the job."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gses_stream as gs

# Five passes, so that one rank sits out the last turn.
OPTIONS = {"distortions": ["gaussian_noise", "contrast"], "severities": [1, 5], "size": 32, "task": "restoration"}
PLAIN = {"distortions": ["contrast"], "size": 32, "task": "restoration", "y_channel": True}


def shifted(_, batch):
    return [each | {"boxes": each["boxes"] + 2, "scores": each["labels"] / 9} for each in batch[1]]


def restorer():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.Sigmoid())


def job(shards, out):
    with pytest.raises(gs.OptionError, match="init_process_group"):
        gs.robustness(restorer(), shards, **OPTIONS)
    dist.init_process_group("gloo")
    rank, model, seen = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(restorer()), []
    model.module[1].running_mean += rank  # as after a training step

    def predict(model, batch):
        seen.append(batch)
        if rank == 1 and len(seen) == fatal_batch:
            raise RuntimeError("out of memory")
        return model(batch[0])

    with pytest.raises(gs.OptionError, match=r"the ranks must score the same model.*weights"):
        gs.robustness(model.module, shards, **OPTIONS)
    fatal_batch, options = 2, OPTIONS | {"out": out / "run", "predict": predict, "batch_size": 20}
    with pytest.raises(RuntimeError if rank else gs.GsesError, match="out of memory"):
        gs.robustness(model, shards, **options)
    assert len(gs.Robustness.load(out / "run").missing) == 3
    seen.clear()
    fatal_batch = None
    resumed = gs.robustness(model, shards, **options)
    assert len(seen) == 2
    whole = gs.robustness(model, shards, **options | {"out": None})
    assert (whole.scores, whole.estimate()) == (resumed.scores, resumed.estimate())
    assert model.training and model.module[1].running_mean.tolist() == [rank] * 3
    if rank == 0:
        assert gs.robustness(model, shards, world_size=1, **options | {"out": None}).scores == resumed.scores
    with pytest.raises(gs.OptionError, match=r"the ranks must score the same model.*crop_border"):
        gs.score(model, shards, crop_border=rank, **PLAIN)
    seen.clear()
    shared = gs.score(model, shards, predict=predict, **PLAIN)
    assert len(seen) == 10
    assert shared == pytest.approx(gs.score(restorer(), shards, world_size=1, **PLAIN), rel=1e-12)
    one = gs.Dataset(shards).fold(0, of=20)[1]  # so that a rank has no image
    assert gs.score(restorer(), one, **PLAIN) == gs.score(restorer(), one, world_size=1, **PLAIN)
    detector = {"model": torch.nn.Identity(), "shards": shards, "predict": shifted}
    assert gs.score(**detector) == gs.score(**detector, world_size=1)
    (out / f"rank-{rank}.json").write_bytes(resumed.to_json())
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_fail_together_carry_on_and_score_as_one(scenes, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launch, *loopback, __file__, scenes.shards, tmp_path], check=True, env=environment, timeout=300)
    alone = gs.robustness(restorer(), scenes.shards, batch_size=20, **OPTIONS)
    for name in "rank-0.json", "rank-1.json", "run/robustness.json":
        saved = json.loads((tmp_path / name).read_text())
        assert saved["mPC"] == pytest.approx(alone.mpc)
        assert saved["settings"] == alone.settings
        assert gs.Robustness.load(tmp_path / name).estimate()["PSNR"] == pytest.approx(alone.estimate()["PSNR"])


if __name__ == "__main__":
    job(sys.argv[1], Path(sys.argv[2]))
