# For a large pretrained network. pbprior.certify starts from this when it is given one.
ks: null
headline: network
data:
  batch_size: 16
sgd:
  optimizer: adamw
  learning_rate: 1.0e-4  # The first rate that is tried.
  weight_decay: 0.01
  schedule: one-cycle
  target_error: null
prior:
  kind: fine-tuned
  epochs: [1, 3]
  min_steps: 15
  variances: [1.0e-8, 3.0e-4]
posterior:
  skip: true
  steps: 100
  parameters: [last layer]
bound:
  inequality: catoni
monte_carlo:
  slack: 5.0e-4
  max_trials: 100000
trainer:
  max_epochs: 1  # What ships is the prior's run, so the run on all the data is short.
