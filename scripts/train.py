"""The same as `fluxnets train`."""

import sys

from fluxnets.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
