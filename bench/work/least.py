"""The least that served.py's turns can cost on our own libraries, in one process or as three servers.

It sends the same texts, and syncs each step before it goes on. It checks nothing, has no timeouts, gates or fences,
and could not recover. It shows how much of a target is left for those.
"""

import asyncio
import sys
from pathlib import Path

import orjson
import uvloop
from counter import row_of
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from gym_adapters.asgi.serve import AppServer
from gym_adapters.http import Server
from gym_adapters.storage.store import Store
from gym_core import Put


async def post(server, path, body):
    return orjson.loads((await server.call("POST", path, body, resend=False)).content)


class Least:
    def __init__(self, store, model_url=None, resources_url=None):
        self._store, self._counts = store, {}
        self._model = model_url and Server(model_url)
        self._resources = resources_url and Server(resources_url)

    async def model(self, body):
        reply = await post(self._model, "/chat/completions", body)
        await self._save(body["user"], len(body["messages"]), reply)
        return reply

    async def resources(self, body):
        self._counts[body["user"]] = self._counts.get(body["user"], 0) + body["count"]
        return {"success": True}

    async def agent(self, row):
        user, params = row["user"], row["responses_create_params"]
        messages = list(params["input"])
        while True:
            reply = await self.model({"user": user, "messages": messages, "tools": params["tools"]})
            messages.append(message := reply["choices"][0]["message"])
            if "tool_calls" not in message:
                result = row | {"response": messages, "reward": int(len(messages) // 2 - 1 == row["expected_count"])}
                await self._save(user, "outcome", result)
                return result
            [call] = message["tool_calls"]
            body = {"user": user, **orjson.loads(call["function"]["arguments"])}
            output = await (post(self._resources, "/v1/tool", body) if self._resources else self.resources(body))
            await self._save(user, len(messages), output)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": orjson.dumps(output).decode()})

    async def _save(self, user, slot, value):
        await self._store.write([Put(user, str(slot), orjson.dumps(value))])


async def serve(role, *words):
    *urls, _, port = words  # They end with `--port N`.

    async def answer(request):
        return Response(orjson.dumps(await handle(orjson.loads(await request.body()))), media_type="application/json")

    async with Store.open(Path(f"{role}.sqlite")) as store:
        handle = getattr(Least(store, *urls), role)
        app = Starlette(
            routes=[Route("/health", lambda _: Response()), Route("/v1/{_:path}", answer, methods=["POST"])]
        )
        await AppServer(app).listen("127.0.0.1", int(port), lambda port: None)


async def collect(kind, url, turns, count, concurrency):
    """`url` is a model's or an agent's."""

    async def play_in_turn():
        for number in numbers:
            row = row_of(int(turns)) | {"user": str(number)}
            result = await (post(agent, "/v1/run", row) if kind == "agent" else least.agent(row))
            output.write(orjson.dumps(result) + b"\n")

    numbers, agent = iter(range(int(count))), Server(url)
    async with Store.open(Path("collector.sqlite")) as store:
        least = Least(store, url)
        with Path("out.jsonl").open("wb") as output:
            await asyncio.gather(*(play_in_turn() for _ in range(int(concurrency))))


if __name__ == "__main__":
    uvloop.run({"serve": serve, "collect": collect}[sys.argv[1]](*sys.argv[2:]))
