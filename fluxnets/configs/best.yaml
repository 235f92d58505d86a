# The recommended model with the recommended features: docs/results.md has its scores. Set features= to what your towers
# and forcing have. Rain lets it conserve water, and EVI lets irrigated and groundwater-fed land evaporate more than that.
features: [met, prec, EVI]
model:
  name: hybrid
