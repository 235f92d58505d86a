"""The same as `fluxnets upscale`."""

import sys

from fluxnets.cli import main

if __name__ == "__main__":
    main(["upscale", *sys.argv[1:]])
