"""How long does it take, and how much memory? Each job runs alone, in a new process."""

from benchmarks.speed import commands, deciding, learning

CASES = commands.CASES | deciding.CASES | learning.CASES
