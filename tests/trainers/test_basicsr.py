"""BasicSR's own pipelines on shards. Run as a program, this file is a job of two ranks."""

import copy
import json
import logging
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import basicsr
import pytest
import torch
import torch.distributed as dist
import yaml
from basicsr.models.sr_model import SRModel
from pairs import Pairs, noise

import gses_stream as gs
from gses_stream.trainers import basicsr as adapter

ROOT = Path(__file__).parents[2]
[DATASETS] = re.findall(r"```yaml\n(scale:.*?)```", (ROOT / "docs/reference/trainers.md").read_text(), re.DOTALL)
REST = """
name: run
model_type: SRModel
num_gpu: 0
network_g: {type: MSRResNet, num_feat: 4, num_block: 1, upscale: 4}
path: {resume_state: ~}
train:
  optim_g: {type: Adam, lr: 0.01}
  scheduler: {type: MultiStepLR, milestones: [5], gamma: 0.5}
  pixel_opt: {type: L1Loss}
  total_iter: 8
val:
  val_freq: 4
  save_img: true
  suffix: ~
  metrics:
    psnr: {type: calculate_psnr, crop_border: 4, test_y_channel: true}
logger: {print_freq: 100, save_checkpoint_freq: 1, use_tb_logger: false}
"""


def make_shards(folder):
    gs.write_shards([gs.Example(noise(41, 50, seed)) for seed in range(7)], folder / "clean")
    Pairs(folder, [(32, 40), (44, 28), (24, 24)], scale=4)
    return folder


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("basicsr"))


def settings(shards, **train):
    """The manual's, made small. An epoch has three iterations."""
    opt = yaml.safe_load(DATASETS + REST)
    small = {"gt_size": 16, "batch_size_per_gpu": 4, "dataset_enlarge_ratio": 2, "num_worker_per_gpu": 1}
    opt["datasets"]["train"] |= {"shards": str(shards / "clean")} | small | train
    opt["datasets"]["val"]["shards"] = str(shards / "shards")
    return opt


def run(opt, folder, *arguments, pipeline=adapter.train_pipeline):
    """The inputs that the model trained on, and the model."""
    file = folder / f"{os.getpid()}.yml"
    file.write_text(yaml.safe_dump(opt))
    seen = SimpleNamespace(inputs=[], model=None)

    def watched(method):
        def call(model, *arguments):
            seen.model = model
            seen.inputs += [model.lq.tolist()] if method is step else []
            return method(model, *arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train", "-opt", str(file), *arguments])
        patch.setattr(SRModel, "optimize_parameters", watched(step := SRModel.optimize_parameters))
        patch.setattr(SRModel, "test", watched(SRModel.test))
        patch.setattr(torch.backends.cudnn, "benchmark", False)
        patch.chdir(folder)
        pipeline(str(folder))
    return seen


def resumed(opt, folder, iteration):
    return opt | {"path": {"resume_state": str(folder / f"experiments/run/training_states/{iteration}.state")}}


@pytest.fixture(scope="module", autouse=True)
def _logs_are_closed():
    yield
    for handler in logging.getLogger("basicsr").handlers[:]:
        logging.getLogger("basicsr").removeHandler(handler)
        handler.close()


@pytest.fixture(scope="module")
def whole(shards, tmp_path_factory):
    """Without `manual_seed`, so that each call draws another."""
    opt, folder = settings(shards), tmp_path_factory.mktemp("whole")
    return SimpleNamespace(opt=opt, folder=folder, **vars(run(opt, folder)))


def test_it_trains_on_a_loaders_batches_and_validates_as_gs_score_does(shards, whole):
    loader = gs.RestorationLoader(
        {shards / "clean": 2},
        batch_size=4,
        size=16,
        degrade=[gs.Downscale(4), gs.GaussianNoise(sigma=(0, 10))],
        augment=[gs.Flip(), gs.QuarterTurn(), gs.CopyBlend()],
        drop_last=True,
        seed=whole.model.opt["manual_seed"],
        device="cpu",
    )
    assert whole.inputs == [low.tolist() for _ in range(3) for low, _ in loader][:8]
    score = gs.score(whole.model.net_g, shards / "shards", y_channel=True, crop_border=4)
    assert whole.model.metric_results["psnr"] == pytest.approx(score["PSNR"], abs=1e-4)
    assert len(list(whole.folder.glob("experiments/run/visualization/*/*_4.png"))) == 3
    saved = gs.score(whole.folder / "experiments/run", shards / "shards")
    assert saved == pytest.approx(score) and saved.convention == score.convention


@pytest.mark.parametrize(("iteration", "mode"), [(1, None), (3, "cpu"), (5, "cuda"), (6, "cuda")])
def test_it_resumes_at_the_next_sample_under_each_prefetcher(whole, monkeypatch, iteration, mode):
    streams = SimpleNamespace(wait_stream=lambda _: None)  # BasicSR's prefetcher runs without a GPU, given these
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: streams)
    opt = resumed(copy.deepcopy(whole.opt), whole.folder, iteration)
    opt["datasets"]["train"] |= {"prefetch_mode": mode, "pin_memory": True}
    later = run(opt, whole.folder)
    assert later.inputs == whole.inputs[iteration:]
    torch.testing.assert_close(later.model.net_g.state_dict(), whole.model.net_g.state_dict(), rtol=0, atol=0)


def test_the_program_resumes_by_itself_and_refuses_other_samples_unless_told(shards, tmp_path):
    def program(_):
        runpy.run_path(str(ROOT / "pipelines/train_basicsr.py"), run_name="__main__")

    def until(total, **changes):
        opt = settings(shards, **changes) | {"val": None}
        opt["train"]["total_iter"] = total
        return run(opt, tmp_path, "--auto_resume", pipeline=program).inputs

    assert [len(until(2)), len(until(7))] == [2, 5]
    with pytest.raises(SystemExit, match=r"size was 16 and is now 24.*delete .*gses_stream.json"):
        until(20, gt_size=24)
    with pytest.raises(SystemExit, match="a step had 4 samples"):
        until(20, batch_size_per_gpu=1)
    (tmp_path / "experiments/run/training_states/gses_stream.json").unlink()
    assert len(until(20, batch_size_per_gpu=1)) == 13


def test_its_test_pipeline_scores_shards_as_it_does_folders(shards, whole, tmp_path):
    folders = {"type": "PairedImageDataset", "name": "folders", "io_backend": {"type": "disk"}}
    folders |= {"dataroot_gt": str(shards / "high"), "dataroot_lq": str(shards / "low")}
    opt = whole.opt | {"path": {"pretrain_network_g": str(whole.folder / "experiments/run/models/net_g_8.pth")}}
    for dataset in whole.opt["datasets"]["val"], folders:
        tested = run(opt | {"datasets": {"test": dataset}}, tmp_path, pipeline=adapter.test_pipeline)
        assert tested.model.metric_results == pytest.approx(whole.model.metric_results)


def test_a_plain_loader_in_its_format_can_be_validated(shards, whole):
    loader = gs.RestorationLoader(shards / "shards", batch_size=1, train=False, format="basicsr")
    before = whole.model.metric_results
    whole.model.validation(loader, 0, None)
    assert whole.model.metric_results == before and len(whole.model.best_metric_results) == 2


def built(folder, phase="train", gpus=0, **changes):
    section = settings(folder)["datasets"][phase] | {"phase": phase, "scale": 4} | changes
    return basicsr.data.build_dataloader(basicsr.data.build_dataset(section), section, gpus, seed=5).loader


def test_the_options_reach_the_loader(shards, monkeypatch):
    choice = {"type": "OneOf", "choices": [[{"type": "JPEG", "quality": [30, 60]}], {"type": "Downscale", "scale": 1}]}
    own = {"crops": 2, "fraction": 0.5, "seed": 9, "max_bad_samples": 1, "memory_cache_gb": 0.1, "channels": 1}
    usual = {"io_backend": {"type": "disk"}, "use_shuffle": True, "meta_info_file": None, "use_rot": False}
    usual |= {"mean": [0.5] * 3, "std": [0.25] * 3}
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    degrade = [{"type": "real_esrgan", "scale": 4}, choice]
    loader = built(shards, gpus=2, degrade=degrade, device="cpu", remote={"retries": 1}, **own | usual)
    assert {name: getattr(loader, name) for name in own} == own
    assert (loader.batch_size, loader.num_threads, loader.remote.retries) == (8, 2, 1)
    assert loader.output == gs.Output(mean=0.5, std=0.25)
    assert loader.augment == (gs.Flip(), gs.CopyBlend())
    assert loader.degrade == (*gs.recipes.real_esrgan(4), gs.OneOf(choices=[[gs.JPEG((30, 60))], [gs.Downscale(1)]]))
    assert (built(shards).seed, built(shards, "val").seed) == (5, 0)
    both = [str(shards / "clean"), str(shards / "shards")]
    assert [built(shards, shards=each).samples_per_epoch for each in (both, dict.fromkeys(both, 2))] == [20, 40]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataroot_gt": "DIV2K"}, "dataroot_gt.*gses-stream convert"),
        ({"io_backend": {"type": "lmdb"}}, "io_backend"),
        ({"num_prefetch_queue": 4}, "works ahead by itself"),
        ({"use_shuffle": False}, "always shuffled"),
        ({"use_flip": True}, "its options are.*use_hflip"),
        ({"use_rot": "yes"}, "use_rot must be True or False"),
        ({"prefetch_mode": "gpu"}, "unknown prefetch_mode"),
        ({"shards": None}, "needs shards"),
        ({"scale": 2}, "scale is 2.*has the scale 4"),
        ({"degrade": ["Downscale"]}, "must list steps"),
        ({"degrade": [{"type": "Shrink"}]}, "unknown type in degrade"),
        ({"degrade": [{"type": "Downscale", "factor": 4}]}, "Downscale in degrade cannot take"),
        ({"phase": "val", "gt_size": 16}, "each image whole"),
    ],
)
def test_an_option_that_would_not_take_effect_is_refused(shards, changes, message):
    with pytest.raises(gs.OptionError, match=message):
        built(shards, **changes)


def test_a_model_that_would_degrade_again_is_refused(shards, tmp_path):
    with pytest.raises(gs.OptionError, match="high_order_degradation: false"):
        run(settings(shards) | {"model_type": "RealESRNetModel"}, tmp_path)


def job(shards, folder):
    """BasicSR's launcher and its wrapper insist on GPUs, so these two stand in."""
    dist.init_process_group("gloo")
    basicsr.utils.options.init_dist = lambda _: None
    SRModel.model_to_device = lambda _, network: torch.nn.parallel.DistributedDataParallel(network)
    opt = settings(shards, batch_size_per_gpu=2)
    first = run(opt, folder, "--launcher=pytorch")
    dist.barrier()
    assert run(resumed(opt, folder, 4), folder, "--launcher=pytorch").inputs == first.inputs[4:]
    (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps([first.model.opt["manual_seed"], first.inputs]))
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_share_one_processs_samples_and_resume(shards, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launch, *loopback, __file__, shards, tmp_path], check=True, env=environment, timeout=300)
    (seed, first), (_, second) = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))
    alone = run(settings(shards) | {"manual_seed": seed, "name": "alone", "val": None}, tmp_path).inputs
    assert [sorted(one + other) for one, other in zip(first, second, strict=True)] == [*map(sorted, alone)]


if __name__ == "__main__":
    job(Path(sys.argv[1]), Path(sys.argv[2]))
