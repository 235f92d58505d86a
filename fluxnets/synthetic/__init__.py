"""A seeded, simulated world whose true fluxes are known."""
