"""Its other public names. They are apart, so that a run which uses none of them starts sooner."""

from gym_adapters.evaluation.fixture import VerifierFixture
from gym_adapters.foreign.loading import load_environment
from gym_adapters.sandboxes.bubblewrap import Bubblewrap
from gym_adapters.sandboxes.harbor import harbor_tasks
from gym_adapters.sandboxes.sandbox import Sandbox
from gym_adapters.sandboxes.unconfined import Unconfined
from gym_adapters.workspace.catalog import load_manifest

__all__ = [
    "Bubblewrap",
    "Sandbox",
    "Unconfined",
    "VerifierFixture",
    "harbor_tasks",
    "load_environment",
    "load_manifest",
]
