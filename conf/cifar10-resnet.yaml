# ResNet-20 on CIFAR-10, for a GPU. It is not tuned, and has been measured only in a shortened form.
ks: [0.75]
claims: [error]
data:
  source: cifar10
  batch_size: 128
network:
  class_path: pbprior.networks.CifarResNet
  init_args:
    blocks: 3
    width: 16
sgd:
  learning_rate: 0.1
  nesterov: true
  weight_decay: 5.0e-4
  label_smoothing: 0.1
  schedule: one-cycle
  target_error: null
  augment: {shift: 4, flip: true}
prior:
  kind: continued
  epochs: 120
  variances: [1.0e-8]  # One λ and one β, fixed in advance, cost nothing.
posterior:
  steps: 100
bound:
  inequality: catoni
  beta: 0.075
monte_carlo:
  slack: 4.0e-4
trainer:
  max_epochs: 30
  precision: bf16-mixed  # For SGD only. Certification is in float32.
