"""Finding the new part of a prompt, so that a parent's sampled tokens are sent again as they were.

Text does not tokenise back to the ids that were sampled. So only what a chat template renders after the
parent's reply is tokenised. That is sound only while the template shows the history as it was; one that has
rewritten it, by dropping earlier reasoning for instance, starts a new branch.
"""

from collections import Counter


def text_after_reply(now: str, then: str, said: str, stop: str) -> str | None:
    """What follows the parent's reply in the rendering `now`, or None if the history was rewritten.

    `then` is the rendering of the parent's own request, `said` the text of its tokens up to the stop token,
    and `stop` that token's text, or empty if it did not end on one. The result begins with `stop`.
    """
    if not now.startswith(then):
        return None
    rest = now[len(then) :]
    if rest.startswith(said + stop):
        return rest[len(said) :]
    # Templates trim white space, and write tool calls with other spacing, quotes and key order. None of that
    # changes the letters and digits, while dropped reasoning or a swallowed message does.
    *turn, after = rest.split(stop, said.count(stop) + 1) if stop else [rest]
    return stop + after if turn and _letters(stop.join(turn)) == _letters(said) else None


def _letters(text: str) -> Counter[str]:
    return Counter(filter(str.isalnum, text.casefold()))
