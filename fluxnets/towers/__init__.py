"""Tower files into a tower store (`ingest`), and reading it back (`store`)."""
