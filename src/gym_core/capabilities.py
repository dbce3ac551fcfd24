"""What the components of a run provide and need, and whether that adds up."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from gym_core.errors import DeclarationError, MismatchError, did_you_mean

TOKEN_IDS = "token_ids"

_FORM = re.compile(r"token_ids|checkpoint:(exported|stateless)|(tool|modality|sandbox):[\w.-]+")
_EXAMPLES = (TOKEN_IDS, "tool:NAME", "modality:image", "sandbox:NAME", "checkpoint:exported", "checkpoint:stateless")
_PROVIDERS = {TOKEN_IDS: ("model",), "modality": ("model",), "tool": ("resources",)}
_BY_MODE = {"exported": ("checkpoint:exported",), "stateless": ("checkpoint:exported", "checkpoint:stateless")}


class Component(NamedTuple):
    role: str
    """`resources`, `agent` or `model`."""
    name: str
    provides: frozenset[str] = frozenset()
    needs: frozenset[str] = frozenset()

    def declaring(self, source: object) -> Self:
        """With the `provides` and `needs` of a class, an engine or a server's settings."""

        def declared(key: str) -> frozenset[str]:
            given = source.get(key) if isinstance(source, Mapping) else getattr(source, key, ())
            return _checked(f"{self.name}.{key}", given)

        return self._replace(provides=self.provides | declared("provides"), needs=self.needs | declared("needs"))

    @classmethod
    def saving(cls, role: str, name: str, checkpoint_mode: str, tools: Iterable[str] = ()) -> Self:
        return cls(role, name, frozenset([*_BY_MODE.get(checkpoint_mode, ()), *(f"tool:{each}" for each in tools)]))

    @classmethod
    def model(cls, name: str, gives_token_ids: bool) -> Self:
        provides = ["modality:text", TOKEN_IDS] if gives_token_ids else ["modality:text"]
        return cls("model", name, frozenset(provides))


def unmet(components: Sequence[Component]) -> list[str]:
    """Each need that the component responsible for it does not provide."""
    lacks = []
    for needy in components:
        for need in sorted(needy.needs):
            family = need.partition(":")[0]
            roles = _PROVIDERS.get(family, ("resources", "agent"))
            asked = [each for each in components if each.role in roles and each is not needy]
            if not any(need in each.provides for each in asked):
                who = " or ".join(f"the {each.role} {each.name}" for each in asked) or "the other components"
                has = sorted(kind for each in asked for kind in each.provides if kind.startswith(f"{family}:"))
                instead = f" (it has {', '.join(has)})" if has else ""
                lacks.append(f"the {needy.role} {needy.name} needs {need}, which is missing from {who}{instead}")
    return lacks


def refuse_mismatches(found: Sequence[str], *, is_allowed: bool, cause: str = "A need is not met") -> None:
    if found and not is_allowed:
        raise MismatchError(
            f"{cause}: {'; '.join(found)}. Mend that, or go on with --allow-mismatch (allow_mismatch= in Python)."
        )


def _checked(where: str, given: Any) -> frozenset[str]:
    if not isinstance(given, list | tuple | set | frozenset | None):
        raise DeclarationError(f"{where} is {given!r:.60}. Make it a list, such as ['{TOKEN_IDS}'].")
    for each in given or ():
        if not (isinstance(each, str) and _FORM.fullmatch(each)):
            hint = did_you_mean(str(each), _EXAMPLES) or f" They look like {', '.join(_EXAMPLES)}."
            raise DeclarationError(f"{where} has {each!r:.60}, which is no capability.{hint}")
    return frozenset(given or ())
