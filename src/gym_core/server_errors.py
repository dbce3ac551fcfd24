"""What a model server's error means, by its code or by the words with which the server itself begins it.

Servers quote requests in their errors, so a phrase that merely occurs in one proves nothing.
"""

import re
from typing import Any, NamedTuple, Self

_FULL_CODES = {"context_length_exceeded", "exceed_context_size_error", "model_context_window_exceeded"}
_FULL_OPENINGS = (
    r"this (model|endpoint)'s maximum (context|prompt) length",  # OpenAI, vLLM, DeepSeek, OpenRouter, xAI
    r"the (decoder )?prompt \((total )?length \d+\)",  # vLLM
    r"you passed \d+ input (tokens|characters)",
    r"'?max_(completion_)?tokens'?( or 'max_completion_tokens')? is too large",  # vLLM, SGLang
    r"max_(completion_)?tokens=\d+ ?cannot be greater than max_model_len",
    r"max_tokens must be at least 1, got (-\d+|0)",
    r"input (length|prompt) \(\d+( tokens)?\) (exceeds|is too long)",
    r"the input \(\d+ tokens\) is longer than the model's context length",  # SGLang
    r"requested token count exceeds the model's maximum context length",
    r"(the )?request (\(\d+ tokens\) )?exceeds the available context size",  # llama.cpp
    r"prompt is too long",  # Anthropic
    r"input length and `max_tokens` exceed context limit",
    r"(the )?input token count (\(\d+\) )?exceeds the maximum",  # Gemini
    r"input validation error: `inputs` (tokens \+ `max_new_tokens` must be|must have less than)",  # TGI
    r"prompt contains \d+ tokens",  # Mistral
    r"input is too long for requested model",  # Bedrock
    r"your input exceeds the context window",
    r"litellm\.ContextWindowExceededError",
)
_FULL = re.compile("|".join(_FULL_OPENINGS), re.IGNORECASE)
_NO_SUCH_MODEL = re.compile(r"(invalid|unknown) model|\S+ is not a valid model", re.IGNORECASE)
_QUOTA_CODES = {
    "insufficient_quota",
    "billing_hard_limit_reached",
    "billing_not_active",
    "billing_error",
    "budget_exceeded",
}
_QUOTA_OPENINGS = (
    r"your credit balance is too low",
    r"insufficient (credits|balance)",
    r"you have reached your specified (workspace )?api usage limits",
    r"budget has been exceeded",
)
_QUOTA = re.compile("|".join(_QUOTA_OPENINGS), re.IGNORECASE)
_BAD_KEY = re.compile(r"api key (expired|not valid)|incorrect api key", re.IGNORECASE)


class ServerError(NamedTuple):
    codes: frozenset[str]
    """Servers put theirs under `code` or `type`, and some a status."""
    message: str

    @classmethod
    def in_body(cls, body: Any) -> Self:
        """From JSON in any of the usual envelopes, or from plain text."""
        if isinstance(body, list) and body:
            body = body[0]
        if isinstance(body, dict):
            body = body.get("error") or (body if "message" in body else body.get("detail"))
        if not isinstance(body, dict):
            return cls(frozenset(), body.strip() if isinstance(body, str) else "")
        codes = frozenset(str(body[key]) for key in ("code", "type") if body.get(key) is not None)
        return cls(codes, str(body.get("message") or body.get("detail") or "").strip())

    @property
    def is_context_full(self) -> bool:
        return bool(self.codes & _FULL_CODES or _FULL.match(self.message))

    @property
    def is_unknown_model(self) -> bool:
        return bool("model_not_found" in self.codes or _NO_SUCH_MODEL.match(self.message))

    @property
    def is_bad_key(self) -> bool:
        """Some providers say so with status 400."""
        return bool(_BAD_KEY.match(self.message))

    @property
    def is_over_any_rate(self) -> bool:
        """The request alone has more tokens than the account may use in a minute, so no wait helps."""
        return self.message.startswith("Request too large for ")

    @property
    def is_out_of_quota(self) -> bool:
        return bool(self.codes & _QUOTA_CODES or _QUOTA.match(self.message))
