"""`python -m planner.compare FILE...` is `planner compare FILE...`."""

import sys

from planner.cli.app import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
