"""Fetches ranges of a remote folder's files through fsspec, with time-outs and retries."""

import asyncio
import concurrent.futures
import errno
import logging
import os
import random
import time
from collections.abc import Callable, Mapping
from typing import Any

import fsspec
from fsspec.asyn import get_loop
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from gses_stream.errors import DataError, OptionError, SetupError
from gses_stream.store.urls import Address

_FIRST_BACK_OFF = 0.25
_LONGEST_BACK_OFF = 30
_LONGEST_TIMEOUT = 4  # times the first
_POLL = 0.01
_SAME_WRONG_ANSWERS = 4  # after which it is the file that is wrong
_REFUSALS = 2
_QUIET_FAILURES = 2


class StoppedError(Exception):
    """The loader was closed."""


def _status(error: BaseException) -> object:
    return getattr(error, "status", None) or getattr(error, "code", None)


def _is_absent(error: BaseException) -> bool:
    """The file, or that part of it. s3fs reports a range past the end as EINVAL."""
    past_the_end = getattr(error, "errno", None) == errno.EINVAL and "range" in str(error).lower()
    return isinstance(error, FileNotFoundError) or _status(error) in (404, 410, 416) or past_the_end


def _is_refusal(error: BaseException) -> bool:
    is_unsigned = any(word in type(error).__name__ for word in ("Credentials", "Certificate"))
    return isinstance(error, PermissionError | TypeError) or _status(error) in (401, 403) or is_unsigned


class Transfer:
    def __init__(self, url: str, storage_options: Mapping[str, Any], retries: int, timeout: float) -> None:
        self._address, self._storage_options = Address(url, storage_options), storage_options
        self.place, self.retries, self._timeout = self._address.place, retries, timeout
        self.stopped = False  # a plain flag, since the garbage collector may set it
        self.fetched_bytes = 0
        self._systems: dict[int, tuple[Any, str]] = {}  # by process, since connections do not survive a fork
        self._system()

    def _system(self) -> tuple[Any, str]:
        if os.getpid() not in self._systems:
            try:
                system, root = fsspec.core.url_to_fs(self._address.folder, **self._storage_options)
            except ImportError as error:
                advice = "In the gses_stream folder, run `pip install '.[s3]'`, or the same with gcs or http"
                raise SetupError(f"cannot read {self.place}: {self._address.retell(error)}. {advice}") from None
            except Exception as error:
                raise OptionError(f"cannot open {self.place}: {self._address.retell(error)}") from None
            self._systems[os.getpid()] = system if system.async_impl else AsyncFileSystemWrapper(system), root
        return self._systems[os.getpid()]

    def pause(self, seconds: float = _POLL) -> None:
        end = time.monotonic() + seconds
        while not self.stopped:
            if (left := end - time.monotonic()) <= 0:
                return
            time.sleep(min(left, _POLL))
        raise StoppedError

    def _request(self, name: str, start: int | None, end: int | None, timeout: float) -> bytes:
        system, root = self._system()
        reading = system._cat_file(f"{root}/{name}{self._address.query}", start=start, end=end)
        future = asyncio.run_coroutine_threadsafe(asyncio.wait_for(reading, timeout), get_loop())
        try:
            while not concurrent.futures.wait([future], 10 * _POLL).done:
                self.pause(0)
        except BaseException:
            future.cancel()
            raise
        content: bytes = future.result()
        self.fetched_bytes += len(content)
        return content

    def fetch(
        self,
        name: str,
        start: int | None = None,
        end: int | None = None,
        objection: Callable[[bytes], str | None] = lambda content: None,
        retries: int | None = None,
    ) -> bytes:
        """Raises OSError if the file is at fault, and DataError if the server is. Some servers ignore the range."""
        tries, timeout, objections, refusals = 1 + (self.retries if retries is None else retries), self._timeout, [], 0
        for done in range(1, tries + 1):
            try:
                content = self._request(name, start, end, timeout)
            except StoppedError:
                raise
            except Exception as error:
                reason, is_final = self._address.retell(error), _is_absent(error)
                refusals += _is_refusal(error)
                if isinstance(error, TimeoutError):  # the link may just be slow
                    timeout = min(2 * timeout, _LONGEST_TIMEOUT * self._timeout)
            else:
                if not (reason := objection(content) or ""):
                    return content
                objections.append(reason)
                is_final = objections.count(reason) >= min(_SAME_WRONG_ANSWERS, tries)
            if is_final:
                raise OSError(reason)
            if done == tries or refusals == _REFUSALS:
                break
            if done > _QUIET_FAILURES:
                logging.getLogger("gses_stream").warning("Retrying %s/%s: %s", self.place, name, reason)
            self.pause(
                min(_FIRST_BACK_OFF * 2 ** (done - 1), _LONGEST_BACK_OFF) * random.SystemRandom().uniform(0.5, 1)
            )
        raise DataError(f"cannot fetch {self.place}/{name} in {done} tries: {reason}")
