"""How a tree is spread over an overlay's layers, so that a fork lays out only what differs from one that is there."""

import stat
from collections.abc import Callable, Iterable, Mapping

from gym_core.sandbox.tree import ChangedNodes, Node, check_place, parents_of, room_for

OPAQUE = (b"user.overlay.opaque", b"y")
"""On a folder that hides the one beneath it in an overlay."""
MOST_LAYERS = 10
"""Of shared ones. Each slows a lookup, and all their paths must fit in the 4 KiB of a mount's options."""

_WHITEOUT = Node(stat.S_IFCHR, 0)
_LEAST_SEALED_ROOM = 64 * 1024


def room_of(nodes: Iterable[Node]) -> int:
    return sum(room_for(node.size) for node in nodes)


def is_worth_sealing(held: Mapping[bytes, Node], layers_below: int) -> bool:
    """Less is quickly laid out again. The bar doubles with each layer, so that small steps do not use them all up."""
    leaves_one_for_a_fork = layers_below + 1 < MOST_LAYERS
    return leaves_one_for_a_fork and room_of(held.values()) >= _LEAST_SEALED_ROOM << layers_below


def is_under_opaque(path: bytes, nodes: Mapping[bytes, Node]) -> bool:
    return any(OPAQUE in nodes[parent].attributes for parent in parents_of(path))


def layer_for(changes: ChangedNodes, before: Callable[[bytes], Node | None]) -> dict[bytes, Node]:
    """What a layer must hold to make these changes to the tree beneath it.

    A folder that has become opaque was made anew, so all that it holds is among the changes.
    """

    def after(path: bytes) -> Node | None:
        return changes[path] if path in changes else before(path)

    def is_folder(path: bytes) -> bool:
        return (node := after(path)) is not None and node.is_folder

    held: dict[bytes, Node] = {}

    def hold(path: bytes) -> None:
        node, earlier = after(path), before(path)
        assert node
        if earlier and OPAQUE in earlier.attributes:  # The base is hidden already, and what lies between must show.
            node = node._replace(attributes=tuple(each for each in node.attributes if each != OPAQUE))
        held[path] = node

    for path, node in changes.items():
        parents = list(parents_of(path))
        if node is None and not (before(path) and all(map(is_folder, parents))):
            continue
        check_place(path, is_folder)
        for parent in parents:
            check_place(parent, is_folder)
            hold(parent)
        if node:
            hold(path)
        elif not is_under_opaque(path, held):  # A whiteout with nothing beneath it would be listed as a broken file.
            held[path] = _WHITEOUT
    return held
