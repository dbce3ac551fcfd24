"""Fetching a benchmark's public data."""

import httpx

from gym_core import InputError


def download(url: str) -> bytes:
    try:
        return httpx.get(url, follow_redirects=True, timeout=30).raise_for_status().content
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = f"status {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else error
        raise InputError(
            f"Cannot download {url}: {cause}. Fetch it another way and pass the file as --source."
        ) from None
