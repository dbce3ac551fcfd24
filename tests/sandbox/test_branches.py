"""A branch of a tree shares that tree's memory, and behaves like a copy."""

import random
import stat

import pytest

from gym_core import parts
from gym_core.sandbox.tree import FileTree, Node


def edit(tree, rng):
    for _ in range(rng.randrange(6)):
        path = b"%d" % rng.randrange(8)
        if rng.random() < 0.4:
            tree.remove(path)
        else:
            tree.put(path, Node(stat.S_IFREG, 0, 1, (tree.piece_for(b"%d" % rng.randrange(4)),)))
    return tree.take_changes()


@pytest.mark.parametrize("seed", range(30))
def test_branches_of_branches_save_what_a_restored_tree_does(seed):
    tree, saved, frozen = FileTree(), {}, []
    for step in range(30):
        restored, plan = FileTree.from_parts(saved), f"{seed} {step}"
        changes = edit(tree, random.Random(plan))
        assert changes == edit(restored, random.Random(plan))
        assert (dict(tree.nodes), len(tree.nodes), tree.room) == (restored.nodes, len(restored.nodes), restored.room)
        parts.update(saved, changes)
        if step % 5 == seed % 5:
            frozen.append((tree, restored.nodes))
            tree = tree.copy() if step % 3 == 0 else tree.branch()
    assert all(dict(each.nodes) == nodes for each, nodes in frozen)
