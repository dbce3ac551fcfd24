"""Usage: token_store.py FUNCTION STORE [NAME]. Prints what the function returns, as JSON."""

import asyncio
import json
import sys

from nemo_gym.token_id_capture.conformance import run_conformance
from nemo_gym.token_id_capture.delivery import finalize_rollout_token_capture, retire_rollout_token_capture
from nemo_gym.token_id_capture.records import TokenEntry

from gym_adapters.integrations.nemo_gym import TokenStore


async def conform(path):
    return await run_conformance(*[lambda: TokenStore(path)] * 3)


async def rebuild(path):
    """What their collector does with a result, which comes on stdin."""
    result, store = json.load(sys.stdin), TokenStore(path)
    built = await finalize_rollout_token_capture(result, store)
    await retire_rollout_token_capture(key := result["_ng_rollout_id"], store, built)
    try:
        await store.begin_call(key, "late")
    except RuntimeError as error:
        result["late_write"] = str(error)
    await store.delete([key])
    await store.begin_call(key, "anew")
    return result


async def write(path, name):
    """Fifty calls at once, under a key that other processes write to as well."""
    store, tokens = (
        TokenStore(path),
        {"prompt_token_ids": [1], "generation_token_ids": [2], "generation_log_probs": [-1]},
    )

    async def call(call_id):
        await store.begin_call("shared", call_id)
        await store.put(TokenEntry(rollout_id="shared", model_call_id=call_id, **tokens))

    await asyncio.gather(*(call(f"{name}{number}") for number in range(50)))


async def freeze(path):
    snapshot = await TokenStore(path).freeze("shared")
    return len(snapshot.entries), snapshot.incomplete


print(json.dumps(asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))))
