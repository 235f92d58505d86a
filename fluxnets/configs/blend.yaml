# Three models blended, without a water balance. Set features= to what your towers and forcing have; it adds
# their moving averages and, with rain, water deficits.
features: [met, prec, EVI]
model:
  name: blend
  features: [memory]
  weights: [0.45, 0.35, 0.2]
  parts:
    - name: multiscale
    - name: xgboost
      depth: 6
      min_child_weight: 200
      column_share: 0.3
      learning_rate: 0.1
      min_rounds: 80
      balance: true
      energy_share: true
      max_rows: 400000
    - {name: fcn, layers: 2, dropout: 0.2, validate_every: 500, patience: 1, max_rows: 1000000}
