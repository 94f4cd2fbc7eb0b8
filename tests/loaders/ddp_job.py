"""A training job for torchrun. It saves a checkpoint after each step, and resumes from the last."""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import gses_stream as gs

GLOBAL_BATCH, EPOCHS = 8, 2
AUGMENT = [gs.GSES(distortions=["contrast", "fog"]), gs.Flip()]


def fingerprints(loader, images):
    return [
        [record.source, record.distortion, hashlib.sha1(image.numpy().tobytes()).hexdigest()]
        for record, image in zip(loader.last_samples, images, strict=True)
        if not record.padding
    ]


def main(shards, out, fatal_step):
    dist.init_process_group("gloo")
    remote = gs.Remote(cache=out / f"node-{os.environ['GROUP_RANK']}", streams=2) if "://" in shards else None
    options = {"batch_size": GLOBAL_BATCH // dist.get_world_size(), "size": 32, "remote": remote}
    loader = gs.DetectionLoader(shards, augment=AUGMENT, **options)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(3, 2, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    parts, steps = {"loader": loader, "model": model, "optimizer": optimizer}, []
    if (out / "checkpoint.pt").exists():
        saved = torch.load(out / "checkpoint.pt")
        steps = saved["steps"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    while loader.epoch < EPOCHS:
        for images, _ in loader:
            optimizer.zero_grad()
            (model(torch.stack(images)) - 1).square().mean().backward()
            optimizer.step()
            dist.all_gather_object(
                gathered := [None] * loader.world_size, (fingerprints(loader, images), loader.state_dict())
            )
            assert all(state == loader.state_dict() for _, state in gathered)
            steps.append(sorted((each for part, _ in gathered for each in part), key=str))
            if len(steps) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            if loader.rank == loader.world_size - 1:
                torch.save(
                    {name: part.state_dict() for name, part in parts.items()} | {"steps": steps}, out / "partial"
                )
                (out / "partial").replace(out / "checkpoint.pt")
    val = gs.DetectionLoader(shards, train=False, **options)
    sources = [record.source for _ in val for record in val.last_samples]
    (out / f"rank-{loader.rank}.json").write_text(json.dumps({"length": len(loader), "val": sources}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
