"""Spans and metrics. Checkpoints have NeMo Gym's names. Without the `otel` extra or a provider, nothing happens."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

_NAME, _ATTRIBUTE = "gym.checkpoint.", "nemo.gym.checkpoint."
_OF_ROLLOUTS = "gym.rollouts."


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
    return getattr(_api().metrics.get_meter("gym-core"), f"create_{kind}")(name)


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
            milliseconds = (time.monotonic() - started) * 1000
            _instrument("histogram", f"{_NAME}operation_duration_ms").record(milliseconds, labels)


def count(name: str, amount: int = 1, **attributes: Any) -> None:
    if _api():
        _instrument("counter", _NAME + name).add(amount, _named(attributes))


def add(name: str, amount: float, **attributes: str) -> None:
    """To one of a run's counters."""
    if _is_in_use():
        _instrument("counter", _OF_ROLLOUTS + name).add(amount, attributes)


def show(name: str, value: float, **attributes: str) -> None:
    """On one of a run's gauges."""
    if _is_in_use():
        _instrument("gauge", _OF_ROLLOUTS + name).set(value, attributes)


def _is_in_use() -> bool:
    """A program that has set a provider has imported it, and the others are spared that import."""
    return "opentelemetry.metrics" in sys.modules and _api() is not None


def trace_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    if api := _api():
        api.propagate.inject(headers)
    return headers
