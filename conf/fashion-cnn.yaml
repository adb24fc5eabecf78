# A small CNN on Fashion-MNIST. docs/results.md says how it was tuned.
ks: [0.75]
tuning: fashion-mnist:45000  # Its own ks and split leave these to the prior.
claims: [error]
data:
  source: fashion-mnist
  batch_size: 128
network:
  class_path: pbprior.networks.SmallCNN
  init_args:
    stages: [[16, 32], [64, 64], [96]]
    dropout: 0.2
sgd:
  learning_rate: 0.1
  nesterov: true
  weight_decay: 1.0e-3
  label_smoothing: 0.1
  schedule: one-cycle
  target_error: null
  augment: {shift: 1, flip: true}
prior:
  kind: continued
  epochs: 14
  variances: [1.0e-8]  # One λ and one β, fixed in advance, cost nothing.
posterior:
  steps: 100
bound:
  inequality: catoni
  beta: 0.085
monte_carlo:
  slack: 4.0e-4
trainer:
  max_epochs: 3
  precision: bf16-mixed  # For SGD only. Certification is in float32.
