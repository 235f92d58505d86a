# The design of paper.yaml cut down to some 20 minutes on 2 cores, for towers with gauge rain and EVI but no LST.
# The choice among trials is made fold by fold.
sweep:
  models:
    - linear
    - {name: xgboost, learning_rate: 0.1}
    - fcn
    - {name: lstm, width: 32, batch_size: 16, max_steps: 960, patience: 3}
    - {name: tcn, width: 16, batch_size: 8, max_steps: 960, validate_every: 120, patience: 3}
  features:
    - [met]
    - [met, prec, EVI]
search:
  trials: 3
  top: 2
  space:
    xgboost: {depth: [4, 6, 8], min_child_weight: [5, 200]}
    fcn: {width: [32, 64], dropout: [0, 0.2], learning_rate: [0.001, 0.003]}
    lstm: {dropout: [0, 0.2], learning_rate: [0.005, 0.01]}
    tcn: {dropout: [0, 0.1], learning_rate: [0.003, 0.01]}
targets: [ET]
