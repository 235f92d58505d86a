import sys

if not sys.flags.safe_path:
    del sys.path[0]  # the working folder, which may be someone else's run

from fluxnets.cli import main

main()
