"""Pinning a workload's components and files, and comparing a run with that."""

from importlib import metadata

from gym_adapters.workspace.content import WorkloadFiles, servers_of
from gym_adapters.workspace.dependencies import package_versions
from gym_core.identity import digest
from gym_core.manifest.composition import Composition
from gym_core.manifest.config import Instance
from gym_core.manifest.documents import child_of
from gym_core.manifest.provenance import Lock, Pin, is_pinned


def lock_of(files: WorkloadFiles) -> Lock:
    return Lock(digest=files.digest, components=_pins(files, files.composition), content=files.content)


def differences(files: WorkloadFiles, running: Composition) -> list[str]:
    """`running` may differ from the files' own, since a run also reads `env.yaml`."""
    lock = files.recorded.lock
    return lock.differences(files.content, _pins(files, running)) if lock else []


def _pins(files: WorkloadFiles, parts: Composition) -> dict[str, Pin]:
    def pin(server: Instance) -> Pin:
        written = child_of(parts.config.as_written, *server.path)
        folder = files.folder_of(server)
        prefix = f"{server.type}/{server.implementation}/"
        own = {name: each for part in files.content.values() for name, each in part.items() if name.startswith(prefix)}
        return Pin(
            implementation=server.implementation,
            version=digest(own)[:12] if folder else f"gym-core {metadata.version('gym-core')}",
            settings={str(key): digest(value)[:12] for key, value in written.items() if is_pinned(str(key))},
            packages=package_versions(folder) if folder else {},
        )

    return {role: pin(server) for role, server in servers_of(parts).items()}
