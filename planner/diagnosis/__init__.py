"""Why a run ran out of memory, and what would have helped."""
