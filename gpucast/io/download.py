"""Download a file whose checksum is known. Importing this module imports requests, which is slow."""

import hashlib
import math
from contextlib import suppress
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter, Retry

from gpucast.errors import GpucastError

TRIES = 4
BACKOFF_S = 1.5
_LONGEST_WAIT_S = 60
_TIMEOUT_S = 30


class _Retry(Retry):
    """These retries wait as long as a server's Retry-After asks, up to a minute."""

    RETRY_AFTER_STATUS_CODES = frozenset((403, 429, 503))  # GitHub limits the rate with either of the first two

    def parse_retry_after(self, retry_after: str) -> float:
        with suppress(urllib3.exceptions.InvalidHeader):
            return super().parse_retry_after(retry_after)
        return 0

    def sleep(self, response: Any = None) -> None:
        if response is not None and (self.get_retry_after(response) or 0) > _LONGEST_WAIT_S:
            raise requests.HTTPError(_refusal(response))
        super().sleep(response)


def download(url: str, sha256: str, most_bytes: int) -> bytes:
    """Return the content at `url`, which must have this checksum. No more than `most_bytes` are read."""
    statuses = (408, 429, 500, 502, 503, 504)
    retry = _Retry(TRIES - 1, backoff_factor=BACKOFF_S, status_forcelist=statuses, raise_on_status=False)
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        # `retry` sees a response only up to its headers.
        for _ in range(TRIES):
            try:
                response = session.get(url, timeout=_TIMEOUT_S, stream=True)
                if not response.ok:
                    raise requests.HTTPError(_refusal(response.raw))
            except (OSError, ValueError) as error:
                raise GpucastError(f"Cannot download {url}: {_cause(error)}.") from error
            with response, suppress(urllib3.exceptions.HTTPError):
                content = response.raw.read(most_bytes, decode_content=True)
                if hashlib.sha256(content).hexdigest() == sha256:
                    return content
    raise GpucastError(f"Cannot download {url}: it arrived cut off or changed, and does not match its checksum.")


def _refusal(response: urllib3.BaseHTTPResponse) -> str:
    answer = f"the server answered {response.status} {response.reason}"
    if wait_s := _Retry().get_retry_after(response):
        return f"{answer}. Wait {math.ceil(wait_s / 60)} min, as it asks"
    return f"{answer}. Wait some minutes, or up to an hour for GitHub" if response.status == 429 else answer


def _cause(error: BaseException) -> str:
    """Return the first of a chain of errors. The later ones only wrap it in the names of classes."""
    while error.__context__:
        error = error.__context__
    return getattr(error, "strerror", None) or str(error)
