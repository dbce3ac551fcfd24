"""Fetching a public file."""

import math

import httpx

from gym_adapters.limits import too_large
from gym_core.errors import InputError


def download(
    url: str, remedy: str = "Fetch it another way and pass the file as --source.", limit: float = math.inf
) -> bytes:
    content = bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response:
            for chunk in response.raise_for_status().iter_bytes():
                content += chunk
                if len(content) > limit:
                    raise InputError(f"{url} is {too_large(int(limit))}.")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = f"status {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else error
        raise InputError(f"Cannot download {url}: {cause}. {remedy}") from None
    return bytes(content)
