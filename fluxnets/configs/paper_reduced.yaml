# The design of paper.yaml cut down for 2 cores, and for towers with gauge rain and EVI but no LST.
# The choice among trials is made fold by fold.
sweep:
  models:
    - linear
    - {name: xgboost, learning_rate: 0.15, patience: 5}
    - {name: fcn, width: 32, layers: 2, max_steps: 900, validate_every: 300}
    - {name: lstm, width: 32, batch_size: 16, piece_steps: 365, max_steps: 480, validate_every: 240}
    - {name: tcn, width: 16, batch_size: 8, max_steps: 480, validate_every: 240}
  features:
    - [met]
    - [met, prec, EVI]
search:
  trials: 2
  top: 2
  space:
    xgboost: {depth: [4, 8]}
    fcn: {learning_rate: [0.003, 0.01]}
    lstm: {learning_rate: [0.005, 0.015]}
    tcn: {learning_rate: [0.003, 0.01]}
targets: [ET]
