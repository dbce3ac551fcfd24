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

DATASET_LICENCES = {
    "Apache 2.0": "Apache-2.0",
    "MIT": "MIT",
    "Creative Commons Attribution 4.0 International": "CC-BY-4.0",
    "Creative Commons Attribution-ShareAlike 4.0 International": "CC-BY-SA-4.0",
    "CC BY-SA 4.0": "CC-BY-SA-4.0",
    "CC BY-NC 3.0": "CC-BY-NC-3.0",
    "GNU General Public License v3.0": "GPL-3.0-only",
    "NVIDIA Internal Use Only, Do Not Distribute": "internal",
    "NVIDIA Evaluation Dataset License Agreement": "",
    "TBD": "",
}
"""NeMo Gym's names for the licences of datasets, each with its name in a manifest if it has one."""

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

SERVE_WEIGHTS = ("local_vllm_model", "genrm_model")
"""How the names of NeMo Gym's model servers begin that load weights themselves."""
