"""Routed experts as NeMo RL spells them in JSON: `nrlre1:TYPE:TOKENSxLAYERSxEXPERTS:BASE64`."""

import base64
import re

from gym_core.capture.experts import RoutedExperts
from gym_core.errors import InputError

_HEAD = re.compile(r"nrlre1:int(8|16|32):[0-9]{1,9}x([0-9]{1,9})x([0-9]{1,9}):")


def envelope_of(experts: RoutedExperts) -> str:
    shape = "x".join(map(str, experts.shape))
    return f"nrlre1:int16:{shape}:{base64.b64encode(experts.data).decode()}"


def experts_in(envelope: object) -> RoutedExperts:
    head = _HEAD.match(envelope) if isinstance(envelope, str) else None
    if head is None:
        raise InputError("The last reply has lost its routed_experts. Send each reply back as it came.")
    try:
        numbers = base64.b64decode(head.string[head.end() :], validate=True)
    except ValueError:
        raise InputError("The last reply's routed_experts are damaged. Send each reply back as it came.") from None
    bits, layers, per_token = map(int, head.groups())
    return RoutedExperts.from_bytes(numbers, bits // 8, layers, per_token)
