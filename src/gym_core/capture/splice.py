"""Finding the new part of a prompt, so that a parent's sampled tokens are sent again as they were.

Text does not tokenise back to the ids that were sampled. So only what a chat template renders after the
parent's reply is tokenised. That is sound only while the template shows the history as it was; one that has
rewritten it, by dropping earlier reasoning for instance, starts a new branch.
"""

from collections.abc import Iterable

from gym_core import items


def text_after_reply(now: str, then: str, said: str, stop: str, reply: Iterable[items.Item]) -> str | None:
    """What follows the parent's reply in the rendering `now`, or None if the history was rewritten.

    `then` is the rendering of the parent's own request, `said` the text of its tokens up to the stop token,
    and `stop` that token's text, or empty if it did not end on one. The result begins with `stop`.
    """
    if not now.startswith(then):
        return None
    rest = now[len(then) :]
    if rest.startswith(said + stop):
        return rest[len(said) :]
    # Templates re-spell tool calls and trim white space, so look for the end of the turn instead.
    pieces = rest.split(stop, said.count(stop) + 1) if stop else []
    if len(pieces) != said.count(stop) + 2:
        return None
    turn = stop.join(pieces[:-1])
    texts = (items.reasoning_text(item) for item in reply if items.kind_of(item) in ("reasoning", "message"))
    return stop + pieces[-1] if all(text.strip() in turn for text in texts) else None
