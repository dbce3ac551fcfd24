"""The same turns as durable steps of LangGraph or DBOS. It prints milliseconds of CPU per turn.

Arguments: the system, the turns and the rollouts. Each has its quickest SQLite set-up that syncs every step.
"""

import asyncio
import operator
import sqlite3
import sys
import tempfile
import time
from typing import Annotated, TypedDict

TEXT, AT_ONCE = "word " * 400, 16
system, turns, rollouts = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


async def timed(rollout):
    async def one(number):
        async with slots:
            assert await rollout(str(number)) == turns - 1

    slots = asyncio.Semaphore(AT_ONCE)
    await one(-1)
    began = time.process_time()
    await asyncio.gather(*map(one, range(rollouts)))
    print(1000 * (time.process_time() - began) / rollouts / turns)


class State(TypedDict):
    messages: Annotated[list, operator.add]
    count: int


async def langgraph(path):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import END, START, StateGraph

    async def model(state):
        return {"messages": [{"role": "assistant", "content": TEXT}]}

    async def tool(state):
        return {"messages": [{"role": "tool", "content": '{"success":true}'}], "count": state["count"] + 1}

    async def after_model(state):
        return "tool" if state["count"] < turns - 1 else END

    async def rollout(name):
        config = {"configurable": {"thread_id": name}, "recursion_limit": 4 * turns}
        return (await app.ainvoke({"messages": [], "count": 0}, config, durability="sync"))["count"]

    graph = StateGraph(State).add_node(model).add_node(tool).add_edge(START, "model").add_edge("tool", "model")
    async with AsyncSqliteSaver.from_conn_string(path) as saver:
        app = graph.add_conditional_edges("model", after_model).compile(checkpointer=saver)
        await timed(rollout)


async def dbos(path):
    from dbos import DBOS

    sqlite3.connect(path).execute("PRAGMA journal_mode = WAL").connection.close()
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}", "log_level": "ERROR"})

    @DBOS.step()
    async def model():
        return {"role": "assistant", "content": TEXT}

    @DBOS.step()
    async def tool(count):
        return count + 1

    @DBOS.workflow()
    async def rollout(name):
        count = 0
        while await model() and count < turns - 1:
            count = await tool(count)
        return count

    DBOS.launch()
    await timed(rollout)
    DBOS.destroy()


with tempfile.TemporaryDirectory() as folder:
    asyncio.run({"langgraph": langgraph, "dbos": dbos}[system](f"{folder}/steps.sqlite"))
