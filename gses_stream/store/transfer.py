"""Fetches ranges of a remote folder's files through fsspec, with time-outs and retries."""

import asyncio
import concurrent.futures
import errno
import random
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.asyn import get_loop
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from gses_stream.errors import DataError, OptionError, SetupError

_FIRST_BACK_OFF = 0.25
_LONGEST_BACK_OFF = 30
_POLL = 0.01
_SAME_SHORT_ANSWERS = 4  # after which it is the file that is short
_USER = re.compile(r"^([\w+.-]+://)([^/?]*)@")
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]+")


class Stopped(Exception):
    """The loader was closed."""


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)


def _is_final(error: BaseException) -> bool:
    """Whether asking again would get the same answer."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    refused = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
    past_the_end = getattr(error, "errno", None) == errno.EINVAL  # as s3fs reports it
    unsigned = "Credentials" in type(error).__name__
    return refused or past_the_end or unsigned or isinstance(error, FileNotFoundError | PermissionError)


class Transfer:
    def __init__(self, url: str, storage_options: Mapping[str, Any], retries: int, timeout: float) -> None:
        folder, mark, query = url.partition("?")
        self.place = _USER.sub(r"\1", folder).rstrip("/")
        user = found[2] if (found := _USER.match(folder)) else ""
        secrets = [user, *user.split(":")[1:], *re.split("[&=]", query)[1::2], *_texts(storage_options)]
        self._secrets = {
            form for each in secrets for form in (each, unquote(each)) if len(form) > 5 and form not in self.place
        }
        self._query, self.retries, self._timeout = mark + query, retries, timeout
        self.stopped = False  # a plain flag, since the garbage collector may set it
        self.fetched_bytes = 0
        try:
            system, root = fsspec.core.url_to_fs(folder.rstrip("/"), **storage_options)
        except ImportError as error:
            advice = "In the gses_stream folder, run `pip install '.[s3]'`, or the same with gcs or http"
            raise SetupError(f"cannot read {self.place}: {self._scrubbed(error)}. {advice}") from None
        except Exception as error:
            raise OptionError(f"cannot open {self.place}: {self._scrubbed(error)}") from None
        self._system, self._root = system if system.async_impl else AsyncFileSystemWrapper(system), root

    def _scrubbed(self, error: BaseException) -> str:
        """Libraries quote whole URLs. So their errors are never chained, only retold."""
        text = _URL_SECRETS.sub("", f"{type(error).__name__}: {error}".rstrip(": "))
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text

    def pause(self, seconds: float = _POLL) -> None:
        end = time.monotonic() + seconds
        while not self.stopped:
            if (left := end - time.monotonic()) <= 0:
                return
            time.sleep(min(left, _POLL))
        raise Stopped

    def _request(self, name: str, start: int | None, end: int | None, timeout: float) -> bytes:
        reading = self._system._cat_file(f"{self._root}/{name}{self._query}", start=start, end=end)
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
        self, name: str, start: int | None = None, end: int | None = None, least: int = 0, retries: int | None = None
    ) -> bytes:
        """Raises OSError if the file is at fault, and DataError if the server is. Some servers ignore the range."""
        timeout, short_lengths = self._timeout, []
        for attempt in range((self.retries if retries is None else retries) + 1):
            if attempt:
                self.pause(
                    min(_FIRST_BACK_OFF * 2 ** (attempt - 1), _LONGEST_BACK_OFF) * random.SystemRandom().uniform(0.5, 1)
                )
            try:
                content = self._request(name, start, end, timeout)
            except Stopped:
                raise
            except Exception as error:
                reason, is_final = self._scrubbed(error), _is_final(error)
                timeout *= 2 if isinstance(error, TimeoutError) else 1  # the link may just be slow
            else:
                if len(content) >= least:
                    return content
                short_lengths.append(len(content))
                reason = f"it is cut short: {len(content):,} bytes came of {least:,}"
                is_final = short_lengths.count(len(content)) >= min(_SAME_SHORT_ANSWERS, self.retries + 1)
            if is_final:
                raise OSError(reason)
        raise DataError(f"cannot fetch {self.place}/{name} in {attempt + 1} tries: {reason}")
