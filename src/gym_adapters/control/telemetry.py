"""Spans and metrics under NeMo Gym's names. Without the `otel` extra, or with no provider set, nothing happens."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

_NAME, _ATTRIBUTE = "gym.checkpoint.", "nemo.gym.checkpoint."


@cache
def _api() -> Any:
    try:
        import opentelemetry.metrics
        import opentelemetry.propagate
        import opentelemetry.trace
    except ImportError:
        return None
    return opentelemetry


@cache
def _instrument(kind: str, name: str) -> Any:
    return getattr(_api().metrics.get_meter("gym-core"), f"create_{kind}")(_NAME + name)


def _named(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key if key == "outcome" else _ATTRIBUTE + key: v for key, v in attributes.items() if v is not None}


@contextmanager
def span(name: str, headers: Mapping[str, str] | None = None, **attributes: Any) -> Iterator[dict[str, Any]]:
    """Yields its attributes, to be added to. `headers` carry the caller's trace."""
    if (api := _api()) is None:
        yield attributes
        return
    parent = api.propagate.extract(headers) if headers else None
    with api.trace.get_tracer("gym-core").start_as_current_span(_NAME + name, parent) as current:
        try:
            yield attributes
        finally:
            current.set_attributes(_named(attributes))


@contextmanager
def timed(operation: str, participant_kind: str) -> Iterator[None]:
    started, outcome = time.monotonic(), "error"
    try:
        yield
        outcome = "ok"
    finally:
        if _api():
            labels = _named({"operation": operation, "participant_kind": participant_kind, "outcome": outcome})
            _instrument("histogram", "operation_duration_ms").record((time.monotonic() - started) * 1000, labels)


def count(name: str, amount: int = 1, **attributes: Any) -> None:
    if _api():
        _instrument("counter", name).add(amount, _named(attributes))


def trace_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    if api := _api():
        api.propagate.inject(headers)
    return headers
