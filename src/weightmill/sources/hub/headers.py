"""Headers of shards that are still on the hub, read by range so that refusals cost no download."""

import io
import os
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.errors import Problems, WeightmillError
from weightmill.sources.checkpoints.checkpoint import Checkpoint, HubOrigin
from weightmill.sources.checkpoints.folder import read_shards
from weightmill.sources.checkpoints.shard import Header, Headers, read_shard
from weightmill.sources.hub.cache import snapshot
from weightmill.sources.hub.client import PARALLEL_REQUESTS, absent, fetch
from weightmill.sources.hub.errors import BadReply, Unreachable, requesting
from weightmill.sources.hub.listing import endpoint
from weightmill.sources.hub.records import Record, read_ranges, record_note, write_ranges
from weightmill.tensors.recipes.tensor import Stored, Tensor

_READ_AHEAD = 16 << 10


class _NoRanges(WeightmillError):
    """The server sends only whole files, as some mirrors do."""


class _RemoteFile(io.RawIOBase):
    """A file on the hub. What is read of it comes from the record, or is added to it."""

    def __init__(self, origin: HubOrigin, filename: str, record: Record) -> None:
        self.origin, self.filename, self.record, self.position = origin, filename, record, 0
        self.range(0, _READ_AHEAD)  # its answer gives the size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.record.size)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = self.range(self.position, len(buffer)) if self.position < self.record.size else b""
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def range(self, start: int, length: int) -> bytes:
        if (start, length) not in self.record.ranges:
            ask, origin = partial(self._request, start, length), self.origin
            data = requesting(ask, origin.repo, origin.commit, self.filename)
            self.record.ranges[start, length] = data
        return self.record.ranges[start, length]

    def _request(self, start: int, length: int) -> bytes:
        from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status, utils

        repo, commit = self.origin.repo, self.origin.commit
        url = hf_hub_url(repo, self.filename, revision=commit, endpoint=endpoint())
        headers = utils.build_hf_headers()  # type: ignore[attr-defined]
        headers |= {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", url, headers=headers, timeout=timeout) as got:
            if got.status_code in (200, 416):  # 416 answers any range of an empty file
                raise _NoRanges
            data = got.read()
            hf_raise_for_status(got)
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", got.headers.get("Content-Range", ""))
        if not span or int(span[1]) != start or len(data) < min(length, int(span[2]) - start):
            raise BadReply("it sent another part of the file than was asked for")
        self.record.size = int(span[2])
        return data[:length]


def read_hub_shards(origin: HubOrigin, names: Collection[str], problems: Problems) -> Headers:
    """The tensors of each sound shard, at the paths that they have once downloaded."""
    headers: Headers = {}
    remote = absent(origin, names)
    fetch(origin, sorted(set(names).difference(remote)))
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        jobs = {n: pool.submit(_read_remote, origin, n) for n in remote}
        for name in names:
            try:
                header = jobs[name].result() if name in jobs else None
            except Unreachable:
                pool.shutdown(cancel_futures=True)
                raise
            except WeightmillError as error:
                problems.add(str(error))
                continue
            if header is None:
                headers |= read_shards(snapshot(origin), [name], problems)
            else:
                headers[name] = header
    return headers


def small_values(checkpoint: Checkpoint, tensor: Tensor) -> Array:
    """A few values that a layout needs, also from a shard that is still on the hub."""
    name = checkpoint.remote.get(tensor.path) if isinstance(tensor, Stored) else None
    if not (checkpoint.hub and name and isinstance(tensor, Stored)) or os.path.exists(tensor.path):
        return tensor.load()
    # In the shard's record, so that they are asked for once, and held to the download.
    with record_note(checkpoint.hub, name).alone():
        record = read_ranges(checkpoint.hub, name) or Record()
        known = len(record.ranges)
        try:
            data = _RemoteFile(checkpoint.hub, name, record).range(tensor.offset, tensor.nbytes)
        except _NoRanges:
            fetch(checkpoint.hub, [name])
            return tensor.load()
        if len(record.ranges) > known:
            write_ranges(checkpoint.hub, name, record)
    return np.frombuffer(data, NUMPY[tensor.dtype]).reshape(tensor.shape)


def ends_differ(checkpoint: Checkpoint, first: Tensor, second: Tensor) -> bool:
    """Whether two matrices of one shape differ in their first or their last row."""
    if not (isinstance(first, Stored) and isinstance(second, Stored) and first.size):
        return False

    def row(matrix: Stored, number: int) -> Array:
        offset = matrix.offset + number * matrix.nbytes // matrix.rows
        values = small_values(checkpoint, replace(matrix, shape=(matrix.cols,), offset=offset))
        return values.astype(np.float32)

    return any(not np.array_equal(row(first, n), row(second, n)) for n in (0, first.rows - 1))


def _read_remote(origin: HubOrigin, name: str) -> Header | None:
    """None if the shard had to be downloaded whole."""

    def read(record: Record) -> Header:
        known = len(record.ranges)
        file = io.BufferedReader(_RemoteFile(origin, name, record), _READ_AHEAD)
        label, path = f"{name} of {origin.repo}", str(snapshot(origin) / name)
        header = read_shard(file, record.size, label, path)
        if len(record.ranges) > known:
            write_ranges(origin, name, record)
        return header

    # Jobs that open the shard at once must plan from the one record that its download is held to.
    with record_note(origin, name).alone():
        saved = read_ranges(origin, name)
        try:
            return read(saved if saved and not saved.is_doubted else Record())
        except _NoRanges:
            fetch(origin, [name])
            return None
        except Unreachable:
            if saved is None or not saved.is_doubted:
                raise
            return read(saved)
