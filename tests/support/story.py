"""A game whose every turn is long, and a wait for a reply that is under way."""

import shutil
import sqlite3
from contextlib import closing, suppress

from gym_adapters import Resources
from gym_core import Call
from support.command import wait_for

# With the template it fills a block of vLLM's prefix cache, which has 64 tokens.
PROMPT = (
    "Tell a long story about a lighthouse on a small island in the north, about the old keeper who lives there with "
    "his dog and two goats, and about the stormy night on which a ship full of oranges lost its way among the rocks."
)


class Story(Resources):
    checkpoint_mode = "stateless"

    def respond(self, message):
        return "Tell another long story.", False

    def verify(self, response):
        return 1


def saved_cuts(journal):
    """The parts of the running reply. It reads a copy, because the run holds the journal's lock."""
    copy = journal.with_name("copy")
    with suppress(OSError, sqlite3.DatabaseError):  # The run may be writing it just now.
        for suffix in ("", "-wal"):
            shutil.copy(f"{journal}{suffix}", f"{copy}{suffix}")
        with closing(sqlite3.connect(copy)) as database:
            cuts = database.execute("SELECT body FROM records WHERE slot LIKE 'cut/%' ORDER BY rowid").fetchall()
        return [call for (body,) in cuts for call in Call.unpack(body)]
    return []


def wait_for_a_cut(journal, version):
    def is_saved():
        return any(span.version == version for cut in saved_cuts(journal) for span in cut.versions)

    wait_for(is_saved, 200)
