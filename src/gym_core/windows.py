"""The context window that a server states when it refuses a request as too long."""

import re

_WINDOW = re.compile(r"(?:maximum (?:context|model) length (?:is|of) |max_model_len=(?:max_total_tokens=)?)(\d{1,12})")
_PROMPT = re.compile(r"(\d{1,12}) tokens from the input messages")


def window_in(refusal: str, prompt_length: int) -> int | None:
    """How many tokens the prompt and the reply may have together, if the refusal says."""
    if not (window := _WINDOW.search(refusal)):
        return None
    # With speculative decoding, SGLang counts the tokens that it reserves as part of the prompt.
    counted = _PROMPT.search(refusal)
    reserved = max(0, int(counted[1]) - prompt_length) if counted else 0
    return int(window[1]) - reserved
