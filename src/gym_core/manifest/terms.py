"""The closed lists of manifests and configs."""

from typing import Literal, get_args

WorkloadKind = Literal["environment", "benchmark"]
Profile = Literal["custom-gym-verifier", "custom-gym-agent-loop", "external-agent-loop", "external-rollout-driver"]
DatasetType = Literal["train", "validation", "example", "benchmark"]
Domain = Literal[
    "math",
    "coding",
    "agent",
    "knowledge",
    "instruction_following",
    "long_context",
    "safety",
    "games",
    "translation",
    "e2e",
    "rlhf",
    "other",
]

KINDS: tuple[WorkloadKind, ...] = get_args(WorkloadKind)
VERIFIER, AGENT_LOOP, EXTERNAL_LOOP, DRIVER = get_args(Profile)

RESOURCES, AGENTS, MODELS, ENVIRONMENT_SERVERS = SERVER_TYPES = (
    "resources_servers",
    "responses_api_agents",
    "responses_api_models",
    "environment_servers",
)
TREE_VARIABLE, INSTANCE_VARIABLE = "NEMO_GYM_CONFIG_DICT", "NEMO_GYM_CONFIG_PATH"
STOCK_AGENT, GYMNASIUM_AGENT = "simple_agent", "gymnasium_agent"
MANIFEST_FILE, CONFIG_FILE, PROVENANCE_FILE = "manifest.yaml", "config.yaml", "provenance.json"
