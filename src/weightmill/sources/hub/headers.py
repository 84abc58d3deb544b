"""Headers of shards that are still on the hub, read by range so that refusals cost no download."""

import base64
import io
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from weightmill.errors import Problems, WeightmillError
from weightmill.sources.checkpoints.checkpoint import HubOrigin
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.folder import read_shards
from weightmill.sources.checkpoints.shard import Header, Headers, read_shard
from weightmill.sources.hub.client import PARALLEL_REQUESTS, absent, download, endpoint, snapshot
from weightmill.sources.hub.errors import Unreachable, explaining
from weightmill.sources.hub.pins import repo_folder, write_json

_READ_AHEAD = 16 << 10


class _NoRanges(WeightmillError):
    """The server sends only whole files, as some mirrors do."""


class _RemoteFile(io.RawIOBase):
    """A file on the hub. What has been read of it is kept with the pins, for the next time."""

    def __init__(self, origin: HubOrigin, filename: str, pins: Path) -> None:
        self.origin, self.filename, self.pins = origin, filename, pins
        folder = pins / repo_folder(origin.repo) / origin.commit
        self.record = folder / f"{quote(filename, safe='')}.json"
        self.position, self.size, self.is_recorded = 0, 0, False
        self.ranges: dict[str, bytes] = {}
        with suppress(WeightmillError, KeyError, TypeError, ValueError, AttributeError, zlib.error):
            saved = read_json(self.record)
            # zlib's checksum keeps a damaged record from being believed.
            ranges = {k: zlib.decompress(base64.b64decode(v)) for k, v in saved["ranges"].items()}
            self.size, self.ranges, self.is_recorded = int(saved["size"]), ranges, True
        self._range(0, _READ_AHEAD)  # its answer gives the size

    def save(self) -> None:
        if not self.is_recorded:
            ranges = {
                k: base64.b64encode(zlib.compress(v)).decode() for k, v in self.ranges.items()
            }
            write_json(self.pins, self.record, {"size": self.size, "ranges": ranges})

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = self._range(self.position, len(buffer)) if self.position < self.size else b""
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _range(self, start: int, length: int) -> bytes:
        span = f"{start}-{start + length - 1}"
        if span not in self.ranges:
            self.ranges[span], self.is_recorded = self._request(span)[:length], False
        return self.ranges[span]

    def _request(self, span: str) -> bytes:
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils._headers import build_hf_headers
        from huggingface_hub.utils._http import hf_raise_for_status, http_stream_backoff

        repo, commit = self.origin.repo, self.origin.commit
        url = hf_hub_url(repo, self.filename, revision=commit, endpoint=endpoint())
        headers = {**build_hf_headers(), "Range": f"bytes={span}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            explaining(repo, commit, self.filename),
            http_stream_backoff("GET", url, headers=headers, timeout=timeout, max_retries=2) as got,
        ):
            if got.status_code in (200, 416):  # 416 answers any range of an empty file
                raise _NoRanges
            hf_raise_for_status(got)
            self.size = int(got.headers["Content-Range"].rpartition("/")[2])
            return got.read()


def read_hub_shards(
    origin: HubOrigin, pins: Path, names: Collection[str], problems: Problems
) -> Headers:
    """The tensors of each sound shard, at the paths that they have once downloaded."""
    headers: Headers = {}
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        jobs = {n: pool.submit(_read_remote, origin, pins, n) for n in absent(origin, names)}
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


def _read_remote(origin: HubOrigin, pins: Path, name: str) -> Header | None:
    """None if the shard had to be downloaded whole."""
    try:
        remote = _RemoteFile(origin, name, pins)
        file = io.BufferedReader(remote, _READ_AHEAD)
        label, path = f"{name} of {origin.repo}", str(snapshot(origin) / name)
        header = read_shard(file, remote.size, label, path)
    except _NoRanges:
        download(origin, [name])
        return None
    remote.save()
    return header
