"""Where a request goes. A rollout posts to the same few paths at every turn, so each path is worked out once."""

from collections.abc import Sequence
from functools import lru_cache

from starlette.routing import Match, Route
from starlette.types import ASGIApp, Scope

from gym_core.checkpoint.segments import split_segments

SEGMENTS = "gym_core.segments"
"""In a scope: what was taken out of its path."""

_MOST_PATHS, _LONGEST_PATH = 4096, 1000


class Routing:
    def __init__(self, routes: Sequence[Route]) -> None:
        """`routes` are the first of their app's, in its order."""
        self._routes = routes
        self._remembered = lru_cache(maxsize=_MOST_PATHS)(self._search)

    def routed(self, scope: Scope) -> tuple[Scope, ASGIApp | None]:
        """The scope without its path's segments, and the endpoint of a POST. The app's router finds all others."""
        search = self._remembered if len(scope["path"]) <= _LONGEST_PATH else self._search
        changes, endpoint = search(scope["method"], scope.get("root_path", ""), scope["path"])
        if "path" in changes or scope.get("path_params"):  # The host's own stay as they are for its middleware.
            scope = dict(scope)
        scope.update(changes, path_params=dict(changes["path_params"]))
        return scope, endpoint

    def _search(self, method: str, root_path: str, whole_path: str) -> tuple[Scope, ASGIApp | None]:
        segments, path = split_segments(whole_path)
        # A host's own parameters are dropped: one named `key` would pass for a rollout's.
        changes: dict[str, object] = {"path_params": {}, SEGMENTS: segments}
        if path != whole_path:
            changes |= {"path": path, "raw_path": None}
        asked = {"type": "http", "method": method, "root_path": root_path, "path": path}
        for route in self._routes if method == "POST" else ():
            match, found = route.matches(asked)
            if match is Match.FULL:
                return {**changes, **found, "route": route}, route.app
        return changes, None
