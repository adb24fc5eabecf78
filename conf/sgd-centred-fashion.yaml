# Bounds SGD's own weights on Fashion-MNIST, with noise on them: the posterior's mean is w_T.
ks: [0.5]
family_size: centred-cnn  # In families.yml.
claims: [error]
data:
  source: fashion-mnist
  batch_size: 100
network:
  class_path: pbprior.networks.OrientedCNN
  init_args: {channels: 16, cell: 4, bars: true}
sgd:
  learning_rate: 0.003  # A low rate and few epochs keep w_T near the prior.
  label_smoothing: 0.1
  schedule: one-cycle
  target_error: null
prior:
  kind: continued
  order: mirrored
  epochs: ${trainer.max_epochs}
  grid: short
  per_tensor: true
posterior:
  start: sgd
  train_mean: false
  steps: 1000
  learning_rate: 0.04
  initial_variance: 3.0e-4
bound:
  inequality: catoni
monte_carlo:
  slack: 1.5e-3
  max_trials: 1000000
trainer:
  max_epochs: 3
