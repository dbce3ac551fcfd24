"""All that is known of one chat template."""

from attrs import field, frozen

from gym_core.templates.syntaxes import REASONING_SYNTAXES, CallSyntax, ReasoningSyntax
from gym_core.templates.workarounds import Workarounds


@frozen(kw_only=True)
class Profile:
    reasoning: ReasoningSyntax | None = None
    calls: CallSyntax | None = None
    """None if no syntax reads its tool calls."""
    workarounds: Workarounds = field(factory=Workarounds)
    stops: tuple[str, ...] = ()
    """The markers with which a model ends its turn."""
    closers: tuple[str, ...] = ()
    """Markers that close a turn and say nothing of what follows, so that one can stand for another."""
    needs_whole_history: bool = True
    """Whether it writes a new message differently after a long conversation than after its last turns."""


def reasoning_syntax_of(template: str) -> ReasoningSyntax | None:
    """Reasoning that a template knows nothing of stays in the text, where the template will show it again."""
    return next((syntax for syntax in REASONING_SYNTAXES if syntax.marker in template), None)
