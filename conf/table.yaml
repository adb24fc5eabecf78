# For tables of a few hundred rows or more: --data.source FILE --data.label COLUMN.
ks: null
headline: network
data:
  batch_size: auto
  standardise: true
network:
  class_path: pbprior.networks.Tabular
  init_args:
    members: null
sgd:
  optimizer: adamw
  learning_rate: 0.015
  weight_decay: 0.05
  label_smoothing: 0.05
  schedule: one-cycle
  target_error: null
prior:
  kind: continued
  epochs: 80
  early_stopping: true  # Noisy labels want few epochs, and clean ones many. S_k alone decides.
  max_values: 28000000  # So that a large table takes about twice as long as boosting.
  min_steps: 40
  variances: [1.0e-8]
posterior:
  skip: true
  steps: 100
  parameters: [last layer]
bound:
  inequality: catoni
monte_carlo:
  slack: 3.0e-4
  relative_slack: 0.01
trainer:
  max_epochs: 10
