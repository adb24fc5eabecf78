# For a network and data that no other preset knows. pbprior.certify starts from this.
ks: null
headline: network
data:
  batch_size: 64
sgd:
  optimizer: adamw
  learning_rate: 0.003
  weight_decay: 0.01
  schedule: one-cycle
  target_error: null
prior:
  kind: continued
  epochs: null  # 20, or the trainer.max_epochs that you give.
  min_steps: 500
  variances: [1.0e-8, 3.0e-4]  # To keep a good prior as it is, or to improve a poor one.
posterior:
  skip: true
  steps: 300
bound:
  inequality: catoni
monte_carlo:
  slack: 5.0e-4
  max_trials: 100000
trainer:
  max_epochs: 10
