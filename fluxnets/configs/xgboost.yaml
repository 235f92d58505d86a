# XGBoost on meteorology, rain, greenness and vegetation type, for water and carbon at once.
model:
  name: xgboost
features: [met, prec, EVI, pft]
targets: [ET, NEE]
