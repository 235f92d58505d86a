# A random forest of LE and H for each plant functional type, from a monthly store. See docs/drivers.md.
targets: [LE, H]
features: [SW_IN, P, TA, WS, LAI, VPD, CO2]
model: {name: forest, per_pft: true, trees: 1000, depth: 30, leaf_rows: 2, column_share: 0.33}
split: {validation: false}
sweep:
  splits: [random, sites]
