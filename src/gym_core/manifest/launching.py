"""The config as a running server gets it: what we hand to NeMo Gym's servers, and what ours read from theirs."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from gym_core.checkpoint.messages import parsed
from gym_core.checkpoint.settings import GlobalBlock, ModelBlock
from gym_core.checkpoint.wire import CAPTURE_TOKEN
from gym_core.errors import InputError, did_you_mean
from gym_core.manifest.config import STAND_IN, Config, Instance, blocks_in
from gym_core.manifest.documents import Map, child_of, plain
from gym_core.manifest.inheritance import reached_from
from gym_core.manifest.terms import AGENTS, ENVIRONMENT_SERVERS, MODELS, RESOURCES, SERVER_TYPES, TREE_VARIABLE
from gym_core.rollout.extras import EXTRA_BODY, TEMPLATE_KWARGS
from gym_core.rollout.task import checked_settings

_Block = TypeVar("_Block", GlobalBlock, ModelBlock)

KINDS = {RESOURCES: "resources", AGENTS: "agent", ENVIRONMENT_SERVERS: "environment", MODELS: "model"}

OWN_KEY = "gym_core"

_OVERRIDES = "sampling_overrides"
_OF_SAMPLING = (EXTRA_BODY, TEMPLATE_KWARGS, _OVERRIDES)
_TOKEN_IDS = "return_token_id_information"
_UNREAD = ("token_capture_gate", "skip_verification")
_POLICY_URL = "policy_base_url"
# With the first two, a verifier's calls to a judge would carry the rollout's key.
_OURS_TO_SET = ("token_id_capture", "observability_enabled", "checkpoint", "head_server")


def called_by(config: Config, instance: Instance) -> list[Instance]:
    """The instances that its settings refer to, at any depth."""
    names = dict.fromkeys(_references_in(instance.settings))
    return [config.instances[name] for name in names if name in config.instances and name != instance.name]


def all_called_by(config: Config, instance: Instance) -> list[Instance]:
    found = [instance]
    for caller in found:
        found += [each for each in called_by(config, caller) if each not in found]
    return found[1:]


def engine_setting(settings: Mapping[str, Any], name: str) -> Any:
    """`base_url`, `api_key` or `model`, as either of NeMo Gym's two common model servers spells it."""
    return settings.get(name) or settings.get(f"openai_{name}")


def unread_settings(instance: Instance) -> list[str]:
    """Those that change what NeMo Gym's server of its kind does, and that ours does not read."""
    names = _UNREAD if instance.type == MODELS else (*_OF_SAMPLING, _TOKEN_IDS, *_UNREAD)
    return [name for name in names if instance.type != RESOURCES and instance.settings.get(name)]


def sampling_of(model: Instance) -> tuple[dict[str, Any], dict[str, Any]]:
    """A model's settings that a request's own replace, and those that replace a request's own."""
    given = {name: plain(model.settings[name]) for name in _OF_SAMPLING if model.settings.get(name)}
    for name, value in given.items():
        try:
            checked_settings({TEMPLATE_KWARGS if name == TEMPLATE_KWARGS else EXTRA_BODY: value})
        except InputError as error:
            raise InputError(f"{model.name}: its `{name}:` block is wrong. {error}") from None
    overrides = given.pop(_OVERRIDES, None)
    # In the metadata they rank below every flag.
    return given, {"metadata": {EXTRA_BODY: overrides}} if overrides else {}


def reads_policy_url(config: Config, instance: Instance) -> bool:
    return _POLICY_URL in reached_from(config.as_written, [instance.path])


def is_stand_in(instance: Instance) -> bool:
    return instance.type == MODELS and instance.implementation == STAND_IN


def tree_for(
    config: Config, instance: Instance, host: str, ports: Mapping[str, int], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """For one of NeMo Gym's servers, which fills in `${...}` itself. An agent names each rollout to its policy."""
    tree = {key: plain(value) for key, value in config.as_written.items() if key not in _OURS_TO_SET}
    for each in (config.instances[name] for name in ports if name in config.instances):
        # Sessions live in one worker, and the loss of just one could not be seen.
        child_of(tree, *each.path).update(host=host, port=ports[each.name], num_workers=None)
    if instance.type == AGENTS:
        tree["token_id_capture"] = {"enabled": True, "all_agents": True, "rebuild_response": False}
    return tree | {key: value for key, value in defaults.items() if not tree.get(key)} | {"dry_run": False}


def instance_in(tree: Map, name: str) -> Instance:
    instances = {each.name: each for each in blocks_in(tree)}
    if name not in instances:
        hint = did_you_mean(name, instances) or f" It has: {', '.join(instances) or 'none'}."
        raise InputError(f"${TREE_VARIABLE} has no server named {name!r:.80}.{hint}")
    if len(written := [each.implementation for each in blocks_in(tree) if each.name == name]) > 1:
        raise InputError(
            f"{name} has settings under both {written[0]} and {written[1]}, and a server has one implementation. "
            "NeMo RL writes to vllm_model, so give our server's folder that name and put all settings there."
        )
    return instances[name]


def peers_of(tree: Map, instance: Instance) -> dict[str, tuple[str, int]]:
    """The address of each server that it refers to."""
    peers = {}
    for *_, name in instance.references():
        peer = instance_in(tree, str(name))
        host, port = peer.settings.get("host"), peer.settings.get("port")
        if not (isinstance(host, str) and isinstance(port, int) and 0 < port < 2**16):
            raise InputError(f"{instance.name} refers to {name}, which has no host and port. Give it both.")
        peers[peer.name] = host, port
    return peers


def urls_in(tree: Map) -> list[str]:
    """Of the servers that have been given an address."""
    placed = [each.settings for each in blocks_in(tree) if each.settings.get("host") and each.settings.get("port")]
    return [f"http://{settings['host']}:{settings['port']}" for settings in placed]


def options_of(tree: Map, instance: Instance) -> dict[str, Any]:
    """The options of `gym serve` that NeMo Gym's settings stand for. Some are for other kinds of server."""
    settings = instance.settings
    is_on = control_token_in(tree) is not None
    urls = {name: f"http://{host}:{port}" for name, (host, port) in peers_of(tree, instance).items()}
    named = {key: (kind, str(name)) for key, kind, name in instance.references()}
    policy = urls.get(named.pop("model_server", ("", ""))[1]) if instance.type == AGENTS else None
    engines = engine_setting(settings, "base_url") if instance.type == MODELS else policy and f"{policy}/v1"
    options = {
        **{key: settings.get(key) for key in ("host", "port", "max_steps")},
        **{f"{each}_url": urls.get(str(instance.referent(f"{each}_server"))) for each in ("agent", "resources")},
        "instance": instance.name,
        "workers": settings.get("num_workers") if instance.type != MODELS else None,
        "judge": [f"{name}={name}@{urls[name]}/v1" for kind, name in named.values() if kind == MODELS],
        "model_url": [engines] if isinstance(engines, str) else plain(engines),
        "lease_grace": _global_block(tree).lease_grace_seconds,
        "checkpoint_root": tree.get("checkpoint_root") if is_on else None,
        "external_staging": all(child_of(tree, "token_id_capture", key) for key in ("enabled", "external_staging")),
    }
    if instance.type == MODELS:
        options |= {"model": engine_setting(settings, "model"), "model_api_key": engine_setting(settings, "api_key")}
        options["return_token_ids"] = settings.get(_TOKEN_IDS)
        block = _model_block(instance)
        options |= {"policy": is_on and block.policy, "generation_cuts": is_on and block.generation_cuts}
    return {key: value for key, value in options.items() if value not in (None, "", [])}


def own_options_of(instance: Instance) -> dict[str, Any]:
    """Any other option of `gym serve`, by its name."""
    if not isinstance(given := instance.settings.get(OWN_KEY) or {}, dict):
        raise InputError(f"{instance.name}: {OWN_KEY} must be a mapping, such as {{store: FILE}}.")
    options = {str(key).replace("-", "_"): plain(value) for key, value in given.items() if value is not None}
    # An option that takes JSON may be written as a mapping.
    return {key: json.dumps(value) if isinstance(value, dict) else value for key, value in options.items()}


def control_token_in(tree: Map) -> str | None:
    block = _global_block(tree)
    if not block.enabled:
        return None
    token = (block.control_auth_token or "").strip()
    if not token:
        raise InputError("checkpoint.enabled is on, and checkpoint.control_auth_token is empty. Set it.")
    if token == "???" or token.startswith("${"):  # Anyone who has seen the config would know this token.
        raise InputError("checkpoint.control_auth_token is left open, or refers to something that is not set. Set it.")
    return token


def capture_token_variable(tree: Map) -> str:
    """The environment variable in which the trainer's token for manifests is."""
    return str(child_of(tree, "token_id_capture", "control_auth_token_env") or CAPTURE_TOKEN)


def check_checkpoints(tree: Map, instance: Instance, *, takes_part: bool, has_root: bool) -> None:
    """Refuse at the start what would otherwise show at the first checkpoint, or at the first restore."""
    if control_token_in(tree) is None:
        return
    if takes_part and not has_root:
        # No default would do: each server runs in its own folder, and the controller may name any other.
        raise InputError(
            f"{instance.name}: checkpoint.enabled is on, and the config has no checkpoint_root. Add it at the top "
            "level: the absolute path of a directory that all checkpoints will be under, such as the trainer's "
            "checkpoint directory."
        )
    if instance.type == AGENTS and (name := instance.referent("model_server")):
        policy = instance_in(tree, str(name))
        if not _is_gated(policy):
            raise _ungated(policy, instance)
    if instance.type == MODELS and not takes_part:
        policies = (each for each in blocks_in(tree) if each.type == MODELS and _agents_of(tree, each))
        has_policy = any(_is_gated(each) for each in policies if each.name != instance.name)
        for agent in _agents_of(tree, instance):
            # Beside a gated policy, NeMo Gym lets an agent whose tokens nobody keeps use another model.
            if _captures_tokens(tree, agent) or not has_policy:
                raise _ungated(instance, agent)


def is_only_a_judge(tree: Map, instance: Instance) -> bool:
    """Whether it is a model that servers call, and that no agent has as its policy."""
    is_called = any(instance.name in _references_in(each.settings) for each in blocks_in(tree))
    return instance.type == MODELS and is_called and not _agents_of(tree, instance)


def _agents_of(tree: Map, model: Instance) -> list[Instance]:
    return [each for each in blocks_in(tree) if each.type == AGENTS and each.referent("model_server") == model.name]


def _captures_tokens(tree: Map, agent: Instance) -> bool:
    is_chosen = child_of(tree, "token_id_capture", "all_agents") or agent.settings.get("token_id_capture")
    return bool(child_of(tree, "token_id_capture", "enabled") and is_chosen)


def _is_gated(model: Instance) -> bool:
    return bool(own_options_of(model).get("policy", _model_block(model).policy))


def _ungated(policy: Instance, agent: Instance) -> InputError:
    return InputError(
        f"{policy.name} is the policy of {agent.name} and is outside the checkpoint gate, so a restored rollout would "
        f"lose its tokens. Turn checkpoint.policy on in the settings of {policy.name}."
    )


def _global_block(tree: Map) -> GlobalBlock:
    return _block(GlobalBlock, tree.get("checkpoint"), "The config's")


def _model_block(model: Instance) -> ModelBlock:
    return _block(ModelBlock, model.settings.get("checkpoint"), f"{model.name}: its")


def _block(shape: type[_Block], given: Any, whose: str) -> _Block:
    try:
        return parsed(shape, {} if given is None else plain(given))
    except InputError as error:
        raise InputError(f"{whose} `checkpoint:` block is wrong. {error}") from None


def _references_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value.get("type") in SERVER_TYPES and isinstance(value.get("name"), str):
        yield value["name"]
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _references_in(each)
