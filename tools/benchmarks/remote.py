"""Shards on moto's S3 server, on loopback and on the same cores."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import boto3

import gses_stream as gs
from benchmarks import peers
from benchmarks.clock import Clock, cold_rate
from benchmarks.detection import ours, warm_up
from benchmarks.inputs import PHOTO_COUNT, Inputs, tars
from benchmarks.report import Report


@contextlib.contextmanager
def _served(shards: Path) -> Iterator[str]:
    """As s3://bucket, and at the URL that it yields."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    os.environ |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_ENDPOINT_URL": endpoint}
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)) and server.poll() is None:
                time.sleep(0.1)
            client = boto3.client("s3", region_name="us-east-1", endpoint_url=endpoint)
            client.create_bucket(Bucket="bucket")
            for path in shards.iterdir():
                client.put_object(Bucket="bucket", Key=path.name, Body=path.read_bytes(), ACL="public-read")
            yield f"{endpoint}/bucket"
        finally:
            server.terminate()


def from_s3(inputs: Inputs, clock: Clock) -> Report:
    def own(*augment: gs.GSES) -> float:
        with tempfile.TemporaryDirectory(dir=inputs.work) as cache:
            make = ours("s3://bucket", *augment, remote=gs.Remote(cache=cache))
            return cold_rate(make, PHOTO_COUNT)

    warm_up(inputs)
    with _served(inputs.shards()) as bucket:
        peer = functools.partial(
            peers.webdataset_loader, [f"{bucket}/{Path(tar).name}" for tar in tars(inputs.shards())]
        )
        distorting = functools.partial(peer, distortion=peers.albumentations_distortion)
        measures = {
            "GSES": lambda: own(gs.GSES()),
            "`webdataset` + Albumentations": lambda: cold_rate(distorting, PHOTO_COUNT),
            "No augmentation": own,
            "`webdataset` + OpenCV": lambda: cold_rate(peer, PHOTO_COUNT),
        }
        rates = clock.at_most(3).in_turns(measures)
    report, (gses, nearest, plain, plain_peer) = Report(), rates.values()
    report.table(("Images/s", *rates), [("From S3, with a cold cache", *rates.values())])
    report.gap("From S3: GSES", gses, nearest)
    report.gap("From S3: no augmentation", plain, plain_peer)
    report.at_least("From S3 with GSES, against `webdataset` with Albumentations", 2, gses, nearest)
    return report
