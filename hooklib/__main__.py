"""`python -m hooklib`."""

import sys

from hooklib.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
