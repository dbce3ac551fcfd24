"""Addresses in object storage, such as `s3://bucket/run/step-100`."""

import re

from attrs import evolve, frozen

from gym_core.errors import InputError

_SCHEMES = ("s3", "gs", "az")
# One slash is enough, because that is what `Path("s3://bucket")` leaves.
_ADDRESS = re.compile(r"([a-z][a-z0-9+]+)://?(.*)", re.IGNORECASE | re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


@frozen
class Address:
    scheme: str
    bucket: str
    parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "/".join([self.bucket_url, *self.parts])

    def __truediv__(self, name: str) -> "Address":
        return evolve(self, parts=(*self.parts, name))

    @property
    def bucket_url(self) -> str:
        return f"{self.scheme}://{self.bucket}"

    @property
    def key(self) -> str:
        return "/".join(self.parts)


def address_in(text: str) -> Address | None:
    """None for a local path. A refusal never quotes the address, which may hold a credential."""
    found = _ADDRESS.fullmatch(f"{text}/" if text.endswith(":") else text)  # A `Path` has made that of "s3://".
    if found is None:
        return None
    scheme = found[1].lower()
    if scheme not in _SCHEMES:
        raise InputError(f"Checkpoints cannot be kept at {scheme}://. Name a directory, or use s3://, gs:// or az://.")
    bucket, *parts = found[2].split("/")
    if not _BUCKET.fullmatch(bucket) or "?" in text:
        raise InputError(
            f"Write the address as {scheme}://BUCKET/PATH. Credentials and the endpoint go in environment variables."
        )
    if not text.isprintable() or "." in parts or ".." in parts:
        raise InputError("An address cannot hold '.' or '..' as a part, or characters that do not print.")
    return Address(scheme, bucket, tuple(part for part in parts if part))
