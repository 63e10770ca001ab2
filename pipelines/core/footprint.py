"""What a piece of work needs of its process and its engines, which decides what may run beside it."""

from collections.abc import Hashable
from dataclasses import dataclass

WORKING_DIRECTORY = "the working directory"
PROCESS = "the process"  # every group of steps uses it, so one that takes it runs alone


@dataclass(frozen=True)
class Footprint:
    """Things are named by any value. Many may use a thing at once, unless one takes it."""

    takes: frozenset[Hashable] = frozenset()
    uses: frozenset[Hashable] = frozenset()

    def __or__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.takes | other.takes, self.uses | other.uses)

    def conflicts_with(self, other: "Footprint") -> bool:
        return bool(self.takes & (other.takes | other.uses) or other.takes & self.uses)
