# A small CNN on MNIST. docs/results.md says how it was tuned.
ks: [0.6]
tuning: mnist:36000  # Its own ks and split leave these to the prior.
claims: [error]
data:
  source: mnist
  batch_size: 128
network:
  class_path: pbprior.networks.SmallCNN
  init_args:
    stages: [[32], [32, 64], [64]]
    dropout: 0.1
sgd:
  learning_rate: 0.1
  nesterov: true
  weight_decay: 5.0e-4
  label_smoothing: 0.1
  schedule: one-cycle
  target_error: null
  augment: {shift: 2, rotate: 10, scale: 0.1}
prior:
  kind: continued
  epochs: 24
  variances: [1.0e-8]  # One λ and one β, fixed in advance, cost nothing.
posterior:
  steps: 100
bound:
  inequality: catoni
  beta: 0.24
monte_carlo:
  slack: 1.0e-4
trainer:
  max_epochs: 8
  precision: bf16-mixed  # For SGD only. Certification is in float32.
