"""An environment and a policy whose rollouts have all that a transcript can show. Tests run it as a file."""

import base64
import os
import signal
import struct
import zlib
from pathlib import Path

from gym_adapters import Resources, tool
from gym_core import items

LOG = "".join(f"line {number:04}: all is well here\n" for number in range(1800)).replace("0900: all", "0900: needle")


def picture(side=48):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    pixels = b"".join(b"\0" + bytes((5 * row, 120, 200)) * side for row in range(side))
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(pixels)) + chunk(b"IEND", b"")
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


class Shop(Resources):
    @tool
    def read_log(self) -> str:
        """Read the whole log."""
        self.reward_turn(0.25)
        return LOG if self.task["has_long_log"] else "All is well."

    @tool
    def look(self):
        """Look at the shelf."""
        return [{"type": "input_image", "image_url": picture()}]

    @tool
    def price(self, item: str) -> dict:
        """What an item costs."""
        if self.task.get("fault") == "key":
            return {}[item]
        if self.task.get("fault") == "zero":
            return 1 / 0
        return {"item": item, "euros": len(item)}

    def verify(self, response):
        reward = {"It costs 4 euros.": 1.0, "About 4.": 0.1}.get(response.output_text, 0.0)
        return {"reward": reward, "verdict": "exact" if reward == 1 else "vague"}


def rows(count):
    faults = {2: "key", 3: "zero", 4: "key"}
    for number in range(count):
        request = {"instructions": "You work in a shop.", "input": f"What does item {number} cost?"}
        fields = {"aisle": ("fruit", "tools")[number % 2], "fault": faults.get(number % 10)}
        yield {"responses_create_params": request, **fields, "has_long_log": number == 0}


def script(request):
    """The members of a group part in turn 2, where the weights change too."""
    task, member = map(int, request.rollout_id.split("-"))
    turn = sum(item["type"] == "function_call_output" for item in request.conversation)
    request.draft.version = 3 + turn // 2
    if task == 9 and Path("kill").exists():
        Path("kill").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    if turn == 0:
        return [items.reasoning("The log may name the price."), items.function_call("read_log", {})]
    if turn == 1:
        return [items.function_call("look", {})]
    if turn == 2:
        return [items.function_call("price", {"item": ("pear", "plum", "melon")[member % 3]})]
    return ("It costs 4 euros.", "About 4.", "השאלה קשה, ואין לי תשובה.")[(task + member) % 3]
