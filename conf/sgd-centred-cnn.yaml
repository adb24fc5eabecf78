# Bounds SGD's own weights on MNIST, with Gaussian noise on them: the posterior's mean is w_T.
ks: [0.5]
family_size: centred-cnn  # In families.yml.
claims: [error]
data:
  source: mnist
  batch_size: 100
network:
  class_path: pbprior.networks.OrientedCNN
  init_args: {channels: 32, cell: 5, deskew: true, sharpen: 1.0}
sgd:
  learning_rate: 0.004  # A low rate and few epochs keep w_T near the prior.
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
  slack: 7.0e-4
  max_trials: 1000000
trainer:
  max_epochs: 3
