# The training recipe of Kraft et al. (2025) to the letter: every optimiser step takes whole two-year windows,
# and the weights are not averaged. The paper does not give its width, learning rate or patience; these are ours.
model:
  name: lstm
  windows: paper
  width: 128
  learning_rate: 0.01
  average_steps: 1
  validate_every: 5
  patience: 20
features: [met]
targets: [ET]
