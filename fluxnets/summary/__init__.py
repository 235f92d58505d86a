"""Products and references into totals, maps, comparisons and NetCDF."""
