"""Tells remote datasets which blocks a rank is about to read."""

import math

import numpy as np

from gses_stream.errors import OptionError
from gses_stream.orders import Streams
from gses_stream.plan import Share, Step
from gses_stream.store.files import block_count
from gses_stream.store.mixture import Mixture
from gses_stream.store.remote import RemoteFiles

_AMPLE_BLOCKS_AHEAD = 8
_LOOKS_A_HORIZON = 4


def _block_bytes(files: RemoteFiles) -> float:
    return max(shard.bytes / block_count(shard) for shard in files.manifest.shards)


class ReadAhead:
    def __init__(self, data: Mixture, share: Share, streams: Streams, nodes: int) -> None:
        self._data, self._share = data, share
        remote = [dataset.files for dataset in data.datasets if isinstance(dataset.files, RemoteFiles)]
        count, window = (streams.count, streams.window) if share.plan.train else (1, 1)
        sharing = math.gcd(nodes, count) if share.deals_in_turn else 1
        block, index = max(map(_block_bytes, remote)), sum(files.index_bytes for files in remote)
        # Each of the node's streams has its window open, a block that is running out, and one that is arriving.
        needed = index + min(count // sharing * (window + 2), len(streams.block_starts) - 1) * block
        if (limit := remote[0].cache.limit) < needed:
            raise OptionError(
                f"{data.place} needs cache_gb={needed / 1e9 * 1.01:.3g} or more with streams={count} and "
                f"window={window}, and has {limit / 1e9:g}; raise it, or lower those"
            )
        blocks_ahead = max(count, min(count + int(limit - needed) // int(2 * block), _AMPLE_BLOCKS_AHEAD))
        plan = share.plan
        positions = blocks_ahead * len(plan) / (len(streams.block_starts) - 1)
        self._steps_ahead = max(round(positions / (share.batch_size * share.world_size)), 1)
        self._steps_to_next_look = 0

    def restart(self) -> None:
        self._steps_to_next_look = 0

    def pass_by(self, step: Step) -> None:
        if self._steps_to_next_look <= 0:
            self._steps_to_next_look = self._steps_ahead // _LOOKS_A_HORIZON
            coming = self._share.positions(step.start)[: self._steps_ahead * self._share.batch_size]
            blocks = self._data.blocks_of(step.epoch.samples(self._share.dealt(coming)).astype(np.intp))
            for dataset in self._data.datasets:
                if isinstance(dataset.files, RemoteFiles):
                    dataset.files.expect([dataset.block(place) for owner, place in blocks if owner is dataset])
        self._steps_to_next_look = self._steps_to_next_look - 1 if step.following.delivered else 0
