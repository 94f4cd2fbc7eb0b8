"""The one memory cache that the loaders of all passes share, and its size."""

import torch

from gses_stream import limits, options
from gses_stream.loaders.memory_cache import MemoryCache, free_bytes

# Of the free memory. Until the model has run, nothing tells how much of a GPU it needs.
_FIRST_SHARE, _SHARE = 0.1, 0.5


class Keeper:
    def __init__(self, gigabytes: float | None) -> None:
        self._is_sized, gigabytes = gigabytes is not None, 0 if gigabytes is None else gigabytes
        self._cache = MemoryCache(round(1e9 * options.number("memory_cache_gb", gigabytes, 0, limits.MAX_CACHE_GB)))

    def cache_for(self, device: torch.device) -> MemoryCache | None:
        if not self._is_sized:
            self._cache.limit = round(_FIRST_SHARE * free_bytes(device))
        return self._cache if self._cache.limit else None

    def note_model_has_run(self, device: torch.device) -> None:
        """torch holds on to the GPU memory that the batch took, so that no longer counts as free."""
        if not self._is_sized:
            self._cache.limit, self._is_sized = round(_SHARE * (self._cache.bytes + free_bytes(device))), True
