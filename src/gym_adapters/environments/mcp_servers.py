"""The MCP servers of one session. Each has a connection of its own, and a stdio server a process of its own."""

import asyncio
import itertools
import os
import re
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack
from functools import partial
from typing import IO, TYPE_CHECKING, Any

import anyio

from gym_adapters import processes, signals
from gym_adapters.environments.mcp_config import Entry, checked_servers
from gym_adapters.environments.session import PROTOCOL_ROUTES
from gym_adapters.environments.tools import SchemaTool, ToolError
from gym_adapters.environments.watch import watching
from gym_adapters.http import Server
from gym_adapters.threads import in_thread
from gym_core import FailureKind, GymError, SetupError, tool_results
from gym_core.errors import did_you_mean
from gym_core.rollout.excuses import Disturbed, NoRoom
from gym_core.rollout.outcome import StepFailed
from gym_core.strict_json import JsonObject

if TYPE_CHECKING:
    from mcp import Client

_LAST_WORDS = 500
_MAY_BE_A_KEY = re.compile(r"[^\s/=&?:@]{8,}")

_numbers = itertools.count()
_reached: set[str] = set()
"""Only at the process's first contact does silence suggest a wrong URL."""


class McpServers:
    """They are named and started when they are first needed, so that `seed` can prepare their files."""

    def __init__(self, named: Callable[[], object], *, keep_state: bool, environment: str | None) -> None:
        """Their processes are marked as those of the `environment`, if one is given."""
        self._named, self._keep_state, self._environment = named, keep_state, environment
        self._connections: dict[str, _Connection] | None = None
        self._failure: StepFailed | SetupError | None = None

    async def tools(self, taken: Collection[str]) -> list[SchemaTool]:
        """A name that is not the only one of its kind gets its server's in front."""
        listed = [(server, tool) for server, each in (await self.opened()).items() for tool in each.tools]
        counts = Counter([*taken, *PROTOCOL_ROUTES, *(_plain(tool.name) for _, tool in listed)])
        tools = []
        for server, tool in listed:
            name = _plain(tool.name if counts[_plain(tool.name)] == 1 else f"{server}_{tool.name}")
            schema = {"name": name, "description": tool.description, "parameters": tool.input_schema}
            tools.append(SchemaTool(schema, partial(self._run, server, tool.name)))
        return tools

    async def text_from(self, server: str, name: str, arguments: JsonObject) -> str:
        return tool_results.text_in(await self._run(server, name, name, arguments))

    async def confirm_not_lost(self) -> None:
        """Before a reward is believed. Today's MCP has no sessions over HTTP, so a restart shows in no reply."""
        for each in (self._connections or {}).values():
            await each.confirm_not_lost()

    def _new_mark(self) -> str:
        return f"{processes.mark_for(self._environment, os.getpid())}mcp{next(_numbers)}" if self._environment else ""

    def raise_any_failure(self) -> None:
        if self._failure:
            raise self._failure

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in (self._connections or {}).values()))

    async def _run(self, server: str, name: str, offered_as: str, arguments: JsonObject) -> Any:
        connections = await self.opened()
        if server not in connections:
            raise GymError(f"mcp_servers has no {server!r}.{did_you_mean(server, connections)}")
        try:
            result = await connections[server].call(name, arguments)
        except StepFailed as failure:
            self._failure = failure
            raise
        output = tool_results.from_mcp(result["content"], result.get("structuredContent"))
        if result.get("isError"):
            raise ToolError(tool_results.text_in(output))
        return output

    async def opened(self) -> dict[str, "_Connection"]:
        if self._connections is None:
            entries = checked_servers(self._named())
            self._connections = {
                name: _Connection(name, entry, self._keep_state, self._new_mark()) for name, entry in entries.items()
            }
        try:
            for each in self._connections.values():
                await each.until_open()
        except (StepFailed, SetupError) as failure:
            self._failure = failure
            raise
        return self._connections


class _Connection:
    """The client must be entered and left in one task, and it fails that task when the network does."""

    def __init__(self, name: str, entry: Entry, keeps_state: bool, mark: str) -> None:
        self._keeps_state, self._mark = keeps_state, mark
        self._was_lost: Callable[[], Awaitable[bool]] | None = None
        self.tools: list[Any] = []
        self._entry = entry
        self._label = f"the MCP server {name}"
        if entry.url:  # Hosted servers often have a key in their path.
            self._label += f" at {Server(entry.url, use_proxy=False).url.netloc.decode()}"
        self._client: Client | None = None
        self._error: BaseException | None = None
        self._stderr: IO[str] | None = None
        self._settled, self._scope = anyio.Event(), anyio.CancelScope()
        self._leave = anyio.Event()
        self._task = asyncio.create_task(self._hold())

    async def until_open(self) -> None:
        await self._settled.wait()
        if self._client:
            return
        cause = self._cause(self._error)
        if self._entry.url in _reached:
            raise NoRoom.at(f"{self._label}, which cannot be reached: {cause}")
        if self._entry.url or isinstance(self._error, OSError):
            raise SetupError(f"Cannot open {self._label}: {cause}. Check its entry in mcp_servers.")
        raise StepFailed(FailureKind.SESSION_LOST, f"Cannot open {self._label}: {cause}")

    async def call(self, name: str, arguments: JsonObject) -> JsonObject:
        from mcp import MCPError
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
        from mcp.types import INVALID_PARAMS

        assert self._client
        if self._task.done():
            raise self._lost(self._error)
        try:
            result = await self._client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            raise self._lost(error) from None
        except Exception as error:
            if isinstance(error, MCPError) and error.code == INVALID_PARAMS:
                raise ToolError(error.message) from None
            message = f"The tool {name} of {self._label} failed: {self._cause(error)}"
            raise StepFailed(FailureKind.RESOURCES_ERROR, message) from None
        return result.model_dump(mode="json", by_alias=True, exclude_none=True)

    async def confirm_not_lost(self) -> None:
        if self._was_lost and (self._task.done() or await self._was_lost()):
            raise self._lost(self._error or ConnectionError("it has gone down meanwhile"))

    async def close(self) -> None:
        self._leave.set()
        if not self._client:
            self._scope.cancel()
        try:
            await asyncio.wait([self._task])
            if self._mark and not self._entry.url:  # Such as a browser that the server has started.
                await in_thread(processes.end_marked, self._mark)
        finally:
            self._scope.cancel()
            if self._stderr:
                self._stderr.close()

    async def _hold(self) -> None:
        from mcp import Client

        signals.in_step.set(None)  # The process outlives the step that starts it, and has a mark of its own.
        try:
            with self._scope:
                async with AsyncExitStack() as stack:
                    client = await stack.enter_async_context(Client(await self._transport(stack)))
                    page = await client.list_tools()
                    self.tools = list(page.tools)
                    while page.next_cursor:
                        page = await client.list_tools(cursor=page.next_cursor)
                        self.tools += page.tools
                    if self._entry.url:
                        _reached.add(self._entry.url)
                    self._client = client
                    self._settled.set()
                    await self._leave.wait()
        except Exception as error:
            self._error = error
        finally:
            self._settled.set()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        import httpx2
        from mcp import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        entry = self._entry
        if entry.url:
            if self._keeps_state:
                root = Server(entry.url, use_proxy=False).url.copy_with(raw_path=b"/")
                self._was_lost = await stack.enter_async_context(watching(str(root)))
            # The step's timeout is the only one.
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=entry.headers, timeout=None))
            return streamable_http_client(entry.url, http_client=http)
        self._stderr = stderr = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115  It outlives the task.
        command, args = str(entry.command), list(map(str, entry.args))
        env = ({processes.MARK: self._mark} if self._mark else {}) | entry.env
        return stdio_client(StdioServerParameters(command=command, args=args, env=env, cwd=entry.cwd), stderr)

    def _lost(self, error: BaseException | None) -> StepFailed:
        """Other rollouts use a server at a URL too, so its loss is not this one's doing."""
        kind = Disturbed if self._entry.url else StepFailed
        return kind(FailureKind.SESSION_LOST, f"The session has lost {self._label}: {self._cause(error)}")

    def _cause(self, error: BaseException | None) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = self._without_keys(str(error) or type(error).__name__).rstrip(".")
        if self._stderr:
            self._stderr.seek(0)
            if said := self._without_keys(self._stderr.read())[-_LAST_WORDS:].strip():
                cause += f". It last wrote: {said}"
        return cause

    def _without_keys(self, text: str) -> str:
        entry = self._entry
        given = " ".join([*entry.env.values(), *entry.headers.values(), *map(str, entry.args), entry.url or ""])
        for word in _MAY_BE_A_KEY.findall(given):
            text = text.replace(word, "[hidden]")
        return text


def _plain(name: str) -> str:
    """Hosted APIs take no other characters in a tool's name."""
    return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
