"""A user's settings for remote shards."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gses_stream import options
from gses_stream.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class Remote:
    """Settings for reading shards from a URL. Pass it as a loader's `remote`.

    Shards are fetched in blocks of about 16 MB, and kept in a cache on the machine's own disk.

    Args:
        cache: The cache's folder, which ranks, loaders and jobs may share. The default is `gses-stream-cache-UID` in
            the temporary folder, where UID is your user id.
        cache_gb: The most that the cache holds, in GB. A size that is too small for the loader is refused, with the
            size that it needs.
        streams: Into how many parts each epoch's blocks are divided. The parts take turns to give a sample. The default
            is the largest power of two, up to 64, that leaves each part at least 16 blocks.
        window: How many blocks each stream shuffles together. More blocks mix better, and need a larger cache.
        retries: How many times a failed request is repeated. The default outlasts an outage of 30 to 60 seconds.
        timeout: The seconds that one request may take. It doubles after each of the request's first two time-outs.
        storage_options: Options for fsspec's file system, such as credentials or an endpoint. If a loader's URLs differ
            in protocol, put each protocol's options under its name: `{"s3": {"anon": True}, "gs": {"token": "anon"}}`.
    """

    cache: str | os.PathLike[str] | None = None
    cache_gb: float = 20
    streams: int | None = None
    window: int = 2
    retries: int = 8
    timeout: float = 60
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        given = self.storage_options
        if not (given is None or (isinstance(given, Mapping) and all(isinstance(name, str) for name in given))):
            raise OptionError("storage_options must be a dict whose keys are the options' names")
        if isinstance(self.cache, str) and "://" in self.cache:
            raise OptionError("cache must be a folder on the node's own disk, not a URL")
        options.settle(
            self,
            cache=None if self.cache is None else options.path("cache", self.cache),
            cache_gb=options.number("cache_gb", self.cache_gb, 1e-6, 1e9),
            streams=None if self.streams is None else options.whole("streams", self.streams, 1, 4096),
            window=options.whole("window", self.window, 1, 4096),
            retries=options.whole("retries", self.retries, 0, 1000),
            timeout=options.number("timeout", self.timeout, 0.001, 86_400),
            storage_options=None if given is None else dict(given),
        )
