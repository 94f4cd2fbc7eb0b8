"""Where a loader's time goes, as its consumer sees it."""

from dataclasses import dataclass

_WORTH_NAMING = 0.05


@dataclass
class Stats:
    """Where a training loop's time goes. Times are in seconds, and printing it gives a one-line verdict.

    Attributes:
        batches: The number of batches delivered.
        samples: The number of samples delivered.
        starting: The wait for each new pipeline's first batch, which includes compiling kernels.
        reading: The time that the loop waited for files to be read or downloaded.
        decoding: The time that the loop waited for images to be decoded.
        augmenting: The time that the loop waited for the operators.
        consuming: The time spent in the loop's own body.
        fetched_bytes: The bytes downloaded from remote shards.
        cache_hits: The number of images that came from the memory cache.
        cache_misses: The number of images that the memory cache did not hold.
        cached_bytes: The bytes that the memory cache holds now.
    """

    batches: int = 0
    samples: int = 0
    starting: float = 0
    reading: float = 0
    decoding: float = 0
    augmenting: float = 0
    consuming: float = 0
    fetched_bytes: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    cached_bytes: int = 0

    @property
    def waiting(self) -> float:
        """The sum of `reading`, `decoding` and `augmenting`."""
        return self.reading + self.decoding + self.augmenting

    @property
    def waiting_share(self) -> float:
        """The share of the loop's time that it waited for a batch, from 0 to 1. `starting` does not count."""
        return self.waiting / (self.waiting + self.consuming) if self.waiting else 0.0

    @property
    def bottleneck(self) -> str | None:
        """The stage with the longest wait: "reading", "decoding" or "augmenting".

        It is None if `waiting_share` is under 5%.
        """
        stage = max(("reading", "decoding", "augmenting"), key=lambda name: getattr(self, name))
        return stage if self.waiting_share >= _WORTH_NAMING else None

    def __str__(self) -> str:
        verdict = f"mostly for {self.bottleneck}" if self.bottleneck else "so the loader keeps up"
        images = self.cache_hits + self.cache_misses
        cache = f"; the memory cache held {self.cache_hits / images:.0%} of the images" if images else ""
        return (
            f"{self.batches:,} batches: the loop waits for data {self.waiting_share:.0%} of the time, {verdict} "
            f"(reading {self.reading:.2f} s, decoding {self.decoding:.2f} s, augmenting {self.augmenting:.2f} s){cache}"
        )
