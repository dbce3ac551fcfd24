"""Asking the server that scored a run for its own metrics. Nothing that goes wrong here costs a result."""

import logging
from contextlib import aclosing
from operator import itemgetter
from pathlib import Path

import anyio
import orjson

from gym_adapters.environments.watch import WatchedServer
from gym_adapters.http import Server, Unreachable, json_of
from gym_adapters.limits import too_large
from gym_adapters.peer import OURS_HEADER
from gym_adapters.threads import in_thread
from gym_core import InputError, strict_json
from gym_core.rollout.server_metrics import ROUTE, ServerMetrics, as_sent

_log = logging.getLogger(__name__)

_SECONDS = 600.0


async def metrics_from(environment: object, results: Path, seconds: float | None) -> ServerMetrics:
    """Our own servers would only repeat the run's figures, so they are not asked."""
    if not isinstance(environment, WatchedServer) or environment.server in environment.ours:
        return ServerMetrics()
    seconds = seconds or _SECONDS
    # A client of its own, which does not wait out an outage as the rollouts' does.
    async with aclosing(Server(str(environment.server.url), use_proxy=False)) as server:
        cause = f"{server.address} did not answer within the step timeout of {seconds:g} s"
        try:
            with anyio.move_on_after(seconds):
                return await _asked(server, results)
        except (Unreachable, InputError, OSError, ValueError) as error:
            cause = str(error).rstrip(".")
    _log.warning("The server's own metrics are missing. %s. The results are saved; the same command asks again.", cause)
    return ServerMetrics(error=f"{cause}.")


async def _asked(server: Server, results: Path) -> ServerMetrics:
    if OURS_HEADER in (await server.probe("/health")).headers:  # With workers, only they have opened it.
        return ServerMetrics()
    if not (sent := await in_thread(_as_sent, results, server.limit)):
        return ServerMetrics()
    reply = await server.call("POST", ROUTE, {"verify_responses": sent}, resend=False, patient=False)
    if reply.status_code in (404, 405):
        return ServerMetrics()
    if not (reply.is_success and (metrics := ServerMetrics.in_reply(json_of(reply)))):
        raise Unreachable(f"At {ROUTE}, {server.quote(reply)}")
    return metrics


def _as_sent(results: Path, limit: int) -> list[orjson.Fragment]:
    """In the order of tasks and repeats, on which figures such as pass@1 of the first k depend."""
    found, size = [], 0
    with results.open("rb") as file:
        for line in file:
            result = strict_json.loads(line, any_depth=True)
            text = strict_json.dumps(as_sent(result))
            found.append(((result["_ng_task_index"], result["_ng_rollout_index"]), text))
            if (size := size + len(text)) > limit:
                raise InputError(f"The request would be {too_large(limit)}")
    return [orjson.Fragment(text) for _, text in sorted(found, key=itemgetter(0))]
