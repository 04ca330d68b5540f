"""`python -m wqljax`: the command line, from a bare checkout too."""

import sys

from wqljax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
