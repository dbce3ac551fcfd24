"""Whole numbers as byte planes, from the lowest byte up, so that small ones take only the bytes that they need."""

import sys
from array import array
from typing import Any


def planes_of(numbers: bytes, width: int) -> list[bytes]:
    """`numbers` are little-endian, of `width` bytes each. The high planes that are all zero are left out."""
    return without_zero_planes([numbers[byte::width] for byte in range(width)])


def without_zero_planes(planes: list[bytes]) -> list[bytes]:
    while planes and planes[-1] == bytes(len(planes[-1])):
        planes.pop()
    return planes


def from_planes(planes: list[bytes], count: int, width: int) -> bytearray:
    numbers = bytearray(count * width)
    for byte, plane in enumerate(planes):
        numbers[byte::width] = plane
    return numbers


def little_endian(values: "array[Any]") -> "array[Any]":
    if sys.byteorder == "big":
        values = values[:]
        values.byteswap()
    return values
