"""The experts to which a mixture-of-experts model routed each token, for a trainer to replay.

A token is routed when it is fed to the model, which the last sampled token never is. So a sequence of n tokens has
n - 1 entries, and the entry of a reply's last token comes with the next call.

A large model has hundreds of numbers for each token, so they stay packed.
"""

import base64
from array import array
from collections.abc import Sequence
from typing import Any, Self

from attrs import field, frozen

from gym_core.capture.planes import from_planes, little_endian, planes_of
from gym_core.errors import InputError
from gym_core.strict_json import JsonObject

WIDTH = 2
_WANTED = "Routed experts are whole numbers from 0 to 32767, in the shape (tokens, layers, experts per token)"


@frozen
class RoutedExperts:
    """Of the shape (tokens, layers, experts per token). Slice it by token; `numpy.asarray` takes it as int16."""

    layers: int
    per_token: int
    data: bytes = field(repr=lambda data: f"<{len(data)} bytes>")
    """Little-endian int16."""

    def __attrs_post_init__(self) -> None:
        if self.layers < 1 or self.per_token < 1 or len(self.data) % self._token_bytes:
            raise InputError(
                f"{len(self.data) // WIDTH} routed experts do not divide into tokens of {self.layers} layers "
                f"with {self.per_token} each."
            )

    @classmethod
    def of(cls, given: Any) -> Self:
        """From nested lists, a NumPy array or a torch tensor."""
        if isinstance(given, cls):
            return given
        described = getattr(given, "__array_interface__", None)
        if described and len(described["shape"]) == 3 and described["typestr"][:2] in ("<i", "<u", "|u"):
            return cls.from_bytes(given.tobytes(), given.itemsize, *given.shape[1:])
        tokens = given.tolist() if hasattr(given, "tolist") else given
        try:
            layers, per_token = len(tokens[0]), len(tokens[0][0])
            if any(len(token) != layers or any(len(layer) != per_token for layer in token) for token in tokens):
                raise ValueError("their tokens differ in shape")
            numbers = array("H", [expert for token in tokens for layer in token for expert in layer])
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            raise InputError(f"{_WANTED}: {error}.") from None
        return cls.from_bytes(little_endian(numbers).tobytes(), WIDTH, layers, per_token)

    @classmethod
    def from_bytes(cls, numbers: bytes, width: int, layers: int, per_token: int) -> Self:
        """From little-endian integers of `width` bytes each."""
        if len(numbers) % width:
            raise InputError(f"{_WANTED}: {len(numbers)} bytes are not a whole number of them.")
        planes = planes_of(numbers, width)
        if len(planes) > WIDTH or (len(planes) == WIDTH and not planes[-1].isascii()):  # That is the sign bit.
            raise InputError(f"{_WANTED}: one is out of that range.")
        return cls(layers, per_token, bytes(from_planes(planes, len(numbers) // width, WIDTH)))

    @classmethod
    def joined(cls, pieces: Sequence["RoutedExperts"]) -> Self:
        first = pieces[0]
        if any(piece.shape[1:] != first.shape[1:] for piece in pieces):
            raise InputError("The routed experts of one sequence differ in their layers or experts per token.")
        return cls(first.layers, first.per_token, b"".join(piece.data for piece in pieces))

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self), self.layers, self.per_token

    def __len__(self) -> int:
        return len(self.data) // self._token_bytes

    def __getitem__(self, tokens: slice) -> Self:
        if not isinstance(tokens, slice) or tokens.step not in (None, 1):
            raise TypeError("Routed experts take only a plain slice. Use numpy.asarray() or tolist() first.")
        start, end, _ = tokens.indices(len(self))
        return type(self)(self.layers, self.per_token, self.data[start * self._token_bytes : end * self._token_bytes])

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": self.shape, "typestr": "<i2", "data": self.data}

    def tolist(self) -> list[list[list[int]]]:
        numbers = little_endian(array("h", self.data)).tolist()
        layers = [numbers[at : at + self.per_token] for at in range(0, len(numbers), self.per_token)]
        return [layers[at : at + self.layers] for at in range(0, len(layers), self.layers)]

    def to_json(self) -> JsonObject:
        return {"shape": list(self.shape), "dtype": "int16", "data": base64.b64encode(self.data).decode()}

    def filled_to(self, tokens: int) -> Self:
        """With entries for tokens that were never routed. They name distinct experts, as a router's replay needs."""
        one_token = little_endian(array("h", range(self.per_token))).tobytes() * self.layers
        return type(self)(self.layers, self.per_token, self.data + one_token * (tokens - len(self)))

    @property
    def _token_bytes(self) -> int:
        return self.layers * self.per_token * WIDTH
