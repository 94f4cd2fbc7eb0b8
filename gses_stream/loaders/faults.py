"""Keeps count of samples that cannot be read, and puts others in their place."""

import logging

from gses_stream import keys
from gses_stream.errors import DataError, SampleError
from gses_stream.plan.epochs import Step
from gses_stream.store.mixture import Mixture


class BadSamples:
    def __init__(self, data: Mixture, limit: int) -> None:
        self._data, self._limit = data, limit
        self.reasons: dict[int, str] = {}

    def add(self, error: SampleError) -> None:
        """Raises unless the sample may be replaced."""
        if not self._limit or error.number in self.reasons:  # a known one comes back when nothing else is left
            raise error
        if len(self.reasons) >= self._limit:
            raise DataError(f"more than max_bad_samples={self._limit} samples are bad. The last: {error}") from error
        self.reasons[error.number] = str(error)
        logging.getLogger("gses_stream").warning("Replacing a sample: %s", error)

    def _is_usable(self, sample: int) -> bool:
        return self._data.first_numbers([sample])[0] not in self.reasons

    def replaced_in(self, step: Step) -> Step:
        if not self.reasons:
            return step
        entries = [
            entry
            if self._is_usable(entry.sample)
            else step.epoch.nearby(entry, keys.derive(entry.key, keys.Use.REPLACEMENT), self._is_usable)._replace(
                padding=True
            )
            for entry in step.entries
        ]
        return step._replace(entries=entries, usable=self._is_usable)
