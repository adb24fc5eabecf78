# A certified head on a frozen trunk, for a folder of images: --data.source FOLDER. Needs timm.
ks: null
pretrained: true  # The trunk was trained on ImageNet, which must not hold your images.
headline: network
data:
  backbone: timm/resnet18.a1_in1k
  image_size: 160
  batch_size: 64
network:
  class_path: pbprior.networks.FullyConnected
  init_args:
    hidden: []
sgd:
  optimizer: adamw
  learning_rate: 0.001
  weight_decay: 0.05
  label_smoothing: 0.1
  schedule: one-cycle
  target_error: null
prior:
  kind: continued
  epochs: [3, 10, 30]  # S_k alone decides.
  min_steps: 40
  variances: [1.0e-8]
posterior:
  skip: true
  steps: 100
bound:
  inequality: catoni
monte_carlo:
  slack: 3.0e-4
trainer:
  max_epochs: 10
