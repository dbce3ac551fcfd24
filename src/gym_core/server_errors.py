"""What a model server's error means, by its code or by the words with which the server itself begins it.

Servers quote requests in their errors, so a phrase that merely occurs in one proves nothing.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple, Self

from gym_core import strict_json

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
    r"input tokens exceed the configured limit",  # OpenAI
    r"please reduce the length of the messages",  # Groq
    r"(invalid request: )?your request exceeded model token limit",  # Kimi
    r"(invalid params, )?context window exceeds limit",  # MiniMax
    r"prompt exceeds max length",  # Z.ai
    r"prompt token count of \d+ exceeds the limit",  # GitHub Copilot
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
    "exceeded_current_quota_error",
}
_QUOTA_OPENINGS = (
    r"your credit balance is too low",
    r"insufficient (credits|balance)",
    r"you have reached your specified (workspace )?api usage limits",
    r"budget has been exceeded",
)
_QUOTA = re.compile("|".join(_QUOTA_OPENINGS), re.IGNORECASE)
_BAD_KEY = re.compile(r"api key (expired|not valid)|incorrect api key", re.IGNORECASE)
_FLAGGED = "flagged_input"
_FLAGGED_CODES = {_FLAGGED, "content_filter", "content_policy_violation", "data_inspection_failed"}
_FLAGGED_OPENINGS = (
    r".{1,100} requires moderation",  # OpenRouter
    r"your input was flagged",
    r"request blocked: ",
    r"invalid prompt: your prompt was flagged",  # OpenAI
    r"content violates usage guidelines",  # xAI
    r"content exists risk",  # DeepSeek
    r"litellm\.ContentPolicyViolationError",
)
_MODERATED = re.compile("|".join(_FLAGGED_OPENINGS), re.IGNORECASE)
# These words may stand anywhere. A false match costs only one more try at a call that has failed anyway.
_UNKNOWN_FIELD = re.compile(
    r"unsupported|unknown|unrecogni[sz]ed|unexpected|extra_forbidden|extra (input|field)|additional ?propert"
    r"|(not|n't) (be )?(support|permit|allow|accept|recogni|include)|is included in the input",
    re.IGNORECASE,
)
_MAX_DETAIL = 20_000
_WINDOW = re.compile(r"(?:maximum (?:context|model) length (?:is|of) |max_model_len=(?:max_total_tokens=)?)(\d{1,12})")
_PROMPT = re.compile(r"(\d{1,12}) tokens from the input messages")


class ServerError(NamedTuple):
    codes: frozenset[str]
    """Servers put theirs under `code` or `type`, and some a status."""
    message: str
    detail: str = ""
    """All that it says, in whichever fields, less the input that it gives back."""

    @classmethod
    def in_body(cls, body: Any) -> Self:
        """From JSON in any of the usual envelopes, or from plain text."""
        said = cls._in_envelope(body)
        match body:
            case {"error": {"metadata": {"raw": raw}}}:  # OpenRouter wraps the error of the provider behind it.
                with suppress(ValueError):
                    raw = strict_json.loads(raw) if isinstance(raw, str) else raw
                inner = cls._in_envelope(raw)
                return cls(said.codes | inner.codes, inner.message or said.message, inner.detail or said.detail)
        return said

    @classmethod
    def _in_envelope(cls, body: Any) -> Self:
        detail = _words_in(body)[:_MAX_DETAIL]
        if isinstance(body, list) and body:
            body = body[0]
        if isinstance(body, dict):
            body = body.get("error") or (body if "message" in body else body.get("detail"))
        if not isinstance(body, dict):
            return cls(frozenset(), body.strip() if isinstance(body, str) else "", detail)
        codes = {str(body[key]) for key in ("code", "type") if body.get(key) is not None}
        if isinstance(metadata := body.get("metadata"), dict):
            codes |= metadata.keys() & {_FLAGGED}
            if "error_type" in metadata:
                codes.add(str(metadata["error_type"]))
        return cls(frozenset(codes), str(body.get("message") or body.get("detail") or "").strip(), detail)

    def names(self, field: str) -> bool:
        return bool(re.search(rf"\b{re.escape(field)}\b", self.detail, re.IGNORECASE))

    @property
    def is_about_unknown_field(self) -> bool:
        return bool(_UNKNOWN_FIELD.search(self.detail))

    @property
    def is_about_user_after_tool(self) -> bool:
        return self.message.startswith("Unexpected role 'user' after role 'tool'")

    @property
    def is_flagged(self) -> bool:
        """The provider's moderation has refused this one request. Some say so with 403, as for a wrong key."""
        return bool(self.codes & _FLAGGED_CODES or _MODERATED.match(self.message))

    @property
    def is_at_output_limit(self) -> bool:
        """OpenAI's reasoning models answer so when the limit is reached before they have anything to show."""
        return self.message.startswith("Could not finish the message because max_tokens")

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


def window_in(refusal: str, prompt_length: int) -> int | None:
    """How many tokens the prompt and the reply may have together, if the refusal says."""
    if not (window := _WINDOW.search(refusal)):
        return None
    # With speculative decoding, SGLang counts the tokens that it reserves as part of the prompt.
    counted = _PROMPT.search(refusal)
    reserved = max(0, int(counted[1]) - prompt_length) if counted else 0
    return int(window[1]) - reserved


def _words_in(value: Any, depth: int = 8) -> str:
    if isinstance(value, dict):
        value = [member for key, member in value.items() if key not in ("input", _FLAGGED)]
    if isinstance(value, list) and depth:
        return " ".join(_words_in(member, depth - 1) for member in value)
    return value if isinstance(value, str) else ""
