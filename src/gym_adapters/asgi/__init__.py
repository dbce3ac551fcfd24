"""Starlette apps. Each runs alone, or mounted under any prefix of another app."""

from gym_adapters.asgi.agent import agent_app
from gym_adapters.asgi.environment import environment_app
from gym_adapters.asgi.middleware import CheckpointMiddleware
from gym_adapters.asgi.model import model_app
from gym_adapters.asgi.resources import resources_app

__all__ = ["CheckpointMiddleware", "agent_app", "environment_app", "model_app", "resources_app"]
