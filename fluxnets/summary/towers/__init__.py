"""Products and references scored at towers."""
