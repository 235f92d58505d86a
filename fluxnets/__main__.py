from fluxnets.cli import main

main()
