# An LSTM on meteorology and rain. Add towers=... and run=... on the command line.
model:
  name: lstm
  width: 64
features: [met, prec]
targets: [ET]
