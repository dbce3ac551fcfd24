"""A name that is looked for in the wrong package, or under a trainer's spelling."""

import importlib
import inspect
import subprocess
import sys

import pytest

import gym_adapters
import gym_core
from gym_core import TrainerSettings
from gym_core._lazy import NAMES_OF_ADAPTERS


@pytest.mark.parametrize("package", NAMES_OF_ADAPTERS)
def test_the_core_knows_each_name_of_the_adapters(package):
    assert sorted(NAMES_OF_ADAPTERS[package]) == sorted(importlib.import_module(package).__all__)


@pytest.mark.parametrize(
    ("asked", "name", "home"),
    [
        (gym_core, "Rollouts", "gym_adapters"),
        (gym_core, "engines", "gym_adapters"),
        (gym_core, "VLLMEngine", "gym_adapters.engines"),
        (gym_adapters, "model_app", "gym_adapters.asgi"),
        (gym_adapters, "EpisodeId", "gym_core"),
    ],
)
def test_the_error_says_where_a_name_lives(asked, name, home):
    remedy = f"from {home} import {name}"
    exec(remedy, {})
    with pytest.raises(AttributeError, match=remedy):
        getattr(asked, name)
    with pytest.raises(ImportError, match=remedy):
        exec(f"from {asked.__name__} import {name}", {})
    assert not hasattr(asked, name)
    assert name not in dict(inspect.getmembers(asked))


def test_the_hint_loads_no_adapter():
    code = "import sys, gym_core; print(hasattr(gym_core, 'Rollouts'), 'gym_adapters' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False False\n"


@pytest.mark.parametrize("capture", [{"token_capture_enabled": True}, {"token_capture": {"enabled": True, "other": 1}}])
def test_the_switches_take_nemo_rl_s_names(capture):
    given = TrainerSettings(capability_discovery_enabled=True, participant_checkpointing_enabled=True, **capture)
    assert given == TrainerSettings(capability_discovery=True, participant_checkpointing=True, token_capture=True)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"participant_checkpointing_enabled": True}, "needs token_capture"),
        ({"capability_discovery_enabled": True, "capability_discovery": False}, "they differ"),
        ({"token_capture": {"enabeld": True}}, "token_capture"),
        ({"capability_discovery_enabeld": True}, "enabeld"),
    ],
)
def test_wrong_switches_are_refused_under_those_names_too(given, said):
    with pytest.raises(ValueError, match=said):
        TrainerSettings(**given)
