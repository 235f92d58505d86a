# Seven learners of NEE, tested on random steps and on unseen sites. docs/gapfill.md names the paper.
# Add your own variables, and numeric or text columns of the site table, to the features.
targets: [NEE]
max_flag: measured
features:
  - TIME_OF_YEAR
  - SOLAR_HOUR
  - PAR
  - TA
  - VPD
  - RH
  - EVI
  - P_mean1to1d
  - P_mean1to7d
  - P_mean1to14d
  - TA_normal
  - P_normal
  - lat
  - lon
  - elevation
  - igbp
sweep:
  splits: [random, leave_one_site_out]
  models:
    - linear
    - {name: stepwise, max_features: 15}
    - {name: tree, depth: 10}
    - forest
    - {name: xgboost, max_rounds: 2000, patience: 50, learning_rate: 0.05, depth: 10, row_share: 0.5, column_share: 0.45}
    - {name: fcn, label: shallow, layers: 1, width: 256}
    - {name: fcn, label: deep, layers: 3, width: 256}
