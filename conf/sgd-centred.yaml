# Bounds the SGD solution itself, with Gaussian noise on its weights: the posterior's mean is w_T.
ks: [0.75]
tuning: mnist:45000  # Its own ks and split leave these to the prior.
claims: [error]
data:
  source: mnist
network:
  class_path: pbprior.networks.FullyConnected
  init_args:
    hidden: [128]
    dropout: 0.1  # Teaches the network to bear noise.
sgd:
  learning_rate: 0.01
  label_smoothing: 0.05
  target_error: 0.02
  augment: {rotate: 8, scale: 0.08}  # With less to memorise, w_T stays nearer the prior.
prior:
  kind: continued
  order: mirrored
  epochs: ${trainer.max_epochs}
  target_error: ${sgd.target_error}  # The same rule, applied to S_k alone.
posterior:
  start: sgd
  train_mean: false
  steps: 1000
  initial_variance: 3.0e-3
bound:
  inequality: catoni
trainer:
  max_epochs: 100
