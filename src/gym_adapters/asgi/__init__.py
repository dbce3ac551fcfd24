"""Starlette apps. Each runs alone, or mounted under any prefix of another app."""

from gym_adapters.asgi.model import model_app

__all__ = ["model_app"]
