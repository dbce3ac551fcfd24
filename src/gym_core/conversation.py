"""An immutable conversation in which a turn costs only what it adds.

A conversation is a linked list, and holds just its last link. Adding items makes new links that point at the old
ones, so all the conversations of one rollout share their beginnings.

Each link has a digest of its item and of the digest before it. Two conversations are equal if their last digests are,
and one begins with another if it has a link with that one's digest. The journal finds saved replies by these digests,
and the ledger finds a call's parent.

A link takes more room than what it points at, so in a long conversation a *stretch* stands for many old links.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Self, cast, overload

from attrs import define, frozen

from gym_core import chat, items, sharing
from gym_core.errors import InputError
from gym_core.identity import digest
from gym_core.items import Item
from gym_core.strict_json import JsonObject

Addition = str | Mapping[str, Any] | Iterable[Mapping[str, Any]]

_ITEM, _LENGTH_AND_DIGEST = attrgetter("item"), attrgetter("length", "digest")

_RECENT_ITEMS = 6
_STRETCH_ITEMS = 8
_DIGEST_BYTES = 16
_FEW_ITEMS = 64  # Folding these would save some 40 KB, and the result unfolds them all again.


class _Messages(NamedTuple):
    """Chat messages as they are kept between turns. One that has only a role and content takes no dict."""

    as_received: bool
    roles: tuple[str | None, ...] = ()
    contents: tuple[Any, ...] = ()
    """The whole message, where the role is None."""

    def followed_by(self, messages: list[JsonObject]) -> "_Messages":
        roles, contents = [], []
        for message in messages:
            role = message["role"] if len(message) == 2 else None
            roles.append(role)
            contents.append(message["content"] if role else message)
        return _Messages(self.as_received, self.roles + tuple(roles), self.contents + tuple(contents))

    def unfolded(self) -> list[JsonObject]:
        pairs = zip(self.roles, self.contents, strict=True)
        return [{"role": role, "content": content} if role else content for role, content in pairs]


@define(eq=False, repr=False, weakref_slot=False)
class _Link:
    previous: "_Link | _Stretch | None"
    held: Item | sharing.Folded
    digest: str
    length: int
    messages: _Messages | None = None
    """A cache for `shared_messages`: its result up to here. Only the latest link keeps one."""

    @property
    def item(self) -> Item:
        held = self.held
        return held if isinstance(held, dict) else sharing.unfolded(held)

    def fold(self) -> None:
        if isinstance(self.held, dict):
            self.held = sharing.folded(self.held) or self.held


@frozen(eq=False, repr=False, weakref_slot=False)
class _Stretch:
    """What some consecutive links held, latest first. Before a stretch there are only stretches."""

    previous: "_Stretch | None"
    held: tuple[Item | sharing.Folded, ...]
    digests: bytes
    length: int

    @classmethod
    def of(cls, links: list[_Link], previous: "_Stretch | None") -> Self:
        digests = bytes.fromhex("".join(link.digest for link in links))
        return cls(previous, tuple(link.held for link in links), digests, links[0].length)

    def links(self) -> Iterator[_Link]:
        """Only for reading: they are not joined."""
        digests = self.digests.hex(" ", _DIGEST_BYTES).split()
        for place, held in enumerate(self.held):
            yield _Link(None, held, digests[place], self.length - place)


class _Replied(NamedTuple):
    items: list[Item]
    last: _Link | None


class Conversation(Sequence[Item]):
    """A sequence of Responses items. `conversation + more` gives a new one that shares the old.

    A string is a user message. Chat messages are converted; items of unknown types are kept.
    Items are copied on the way in. Treat those that you read back as read-only.
    """

    __slots__ = ("_last", "_replied")

    def __init__(self, content: Addition = ()) -> None:
        self._last: _Link | None = None
        if isinstance(content, Conversation):
            self._share_links_of(content)
        else:
            self._last = _extend(None, content)
        self._replied: _Replied | None = None

    def __add__(self, more: Addition) -> "Conversation":
        if self._replied and type(more) is list:
            with_reply, count = self.take_reply(more)
            return _ending_in(_extend(with_reply._last, more[count:]))
        return _ending_in(_extend(self._last, more))

    @property
    def digest(self) -> str:
        """Equal for conversations that a model cannot tell apart."""
        return self._last.digest if self._last else ""

    def digest_with_reply(self, output: Sequence[Item]) -> str:
        """That of `self + output`. A loop will soon add the same, so the result is kept for it."""
        last = _extend(self._last, output)
        added: list[Item] = []
        link: _Link | _Stretch | None = last
        while isinstance(link, _Link) and link is not self._last:
            added.append(link.item)
            link = link.previous
        self._replied = _Replied(added[::-1], last)
        return last.digest if last else ""

    def take_reply(self, entries: list[Any]) -> "tuple[Conversation, int]":
        """Use up the result that `digest_with_reply` has kept, if `entries` begin with that reply.

        Returns the conversation with the reply, and how many entries that covers. Otherwise, this one and 0.
        """
        replied = self._replied  # Read once: another thread may be adding to the same conversation.
        if not (replied and entries[: len(replied.items)] == replied.items):
            return self, 0
        self._replied = None  # It has served.
        return _ending_in(replied.last), len(replied.items)

    def prefixes(self) -> Iterator[tuple[int, str]]:
        """The length and digest of each beginning, longest first."""
        return map(_LENGTH_AND_DIGEST, self._links())

    def after(self, beginning: "Conversation") -> list[Item] | None:
        """The items that follow `beginning`, or None if the conversation does not start with it."""
        if beginning and (len(beginning), beginning.digest) not in self.prefixes():
            return None
        return self[len(beginning) :]

    def to_chat(self) -> list[dict[str, Any]]:
        """The conversation as Chat Completions messages."""
        return chat.messages_as_written(self)

    def shared_messages(self, *, as_received: bool = False) -> tuple[JsonObject, ...]:
        """The messages to send. Only what is new since the last call is converted, so they must not be changed."""
        known = _Messages(as_received)
        new = []
        for link in self._links():
            cached = link.messages
            if cached and cached.as_received == as_received:
                known = cached
                link.messages = None
                break
            new.append(link.item)
        added = chat.messages_from_items(reversed(new), as_received=as_received)
        messages = (*known.unfolded(), *added)
        if self._last and messages[-1]["role"] != "assistant":  # Later items could still join such a one.
            self._last.messages = known.followed_by(added)
        return messages

    def fold_old_items(self) -> None:
        """For a conversation that is held for long. Its older items then take less room, and longer to read."""
        if len(self) <= _FEW_ITEMS:
            return
        links = []
        earlier: _Link | _Stretch | None = self._last
        while isinstance(earlier, _Link):
            links.append(earlier)
            earlier = earlier.previous
        with_messages = next((place for place, link in enumerate(links) if link.messages), 0)
        recent = max(_RECENT_ITEMS, with_messages + 1)  # A stretch has no place for the cache.
        old = links[recent:]
        if len(old) >= _STRETCH_ITEMS:
            for link in old:
                link.fold()  # In place, for the conversations that branched off here.
            links[recent - 1].previous = _Stretch.of(old, earlier)

    def __len__(self) -> int:
        return self._last.length if self._last else 0

    def __reversed__(self) -> Iterator[Item]:
        return map(_ITEM, self._links())

    def __iter__(self) -> Iterator[Item]:
        return iter(self._from(0))

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            wanted = range(len(self))[index]
            if index.stop is None and index.step is None:
                return self._from(wanted.start)
            first = min(wanted[0], wanted[-1]) if wanted else len(self)
            end = self._from(first)
            return [end[place - first] for place in wanted]
        length = range(len(self))[index] + 1
        return next(link.item for link in self._links() if link.length == length)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conversation) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Conversation, (list(self),)  # The default would recurse once per item.

    def __repr__(self) -> str:
        return f"Conversation({list(self)!r})"

    def _share_links_of(self, other: Self) -> None:
        self._last = other._last

    def _from(self, first: int) -> list[Item]:
        """The links before that item are not visited."""
        held: list[Item | sharing.Folded] = []
        node: _Link | _Stretch | None = self._last
        while type(node) is _Link and node.length > first:
            held.append(node.held)
            node = node.previous
        while type(node) is _Stretch and node.length > first:
            held += node.held[: node.length - first]
            node = node.previous
        held.reverse()
        if tuple in map(type, held):  # Most conversations have none that is folded.
            return [each if isinstance(each, dict) else sharing.unfolded(each) for each in held]
        return cast(list[Item], held)

    def _links(self) -> Iterator[_Link]:
        node: _Link | _Stretch | None = self._last
        while node:
            if isinstance(node, _Link):
                yield node
            else:
                yield from node.links()
            node = node.previous


def _ending_in(last: _Link | None) -> Conversation:
    conversation = Conversation.__new__(Conversation)
    conversation._last, conversation._replied = last, None  # noqa: SLF001  This is its second constructor.
    return conversation


def _extend(last: _Link | None, more: Addition) -> _Link | None:
    if isinstance(more, str):
        more = [items.user_message(more)]
    elif not isinstance(more, (list, tuple)) and isinstance(more, Mapping):  # The first test is far quicker.
        more = [more]
    chained, length = (last.digest, last.length) if last else ("", 0)
    for entry in more:
        for item in _items_from(entry):
            chained, length = digest(chained, items.meaning_of(item)), length + 1
            last = _Link(last, item, chained, length)
    return last


def _items_from(entry: Any) -> list[Item]:
    try:
        copy = sharing.copied(entry)
        if isinstance(copy, dict) and copy.get("object") != "response" and items.kind_of(copy) is not None:
            return chat.items_from_message(copy)
    except (TypeError, ValueError, KeyError, AttributeError):
        pass
    if isinstance(entry, Mapping) and entry.get("object") == "response":
        raise InputError("A response is not a conversation item. Add `response.output` to the conversation.")
    raise InputError(
        f"{entry!r:.200} is not a conversation item. Give a Chat message ('role' and 'content') "
        "or a Responses item (with a 'type'), as JSON values."
    )
