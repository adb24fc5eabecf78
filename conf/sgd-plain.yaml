# A plain SGD solution on MNIST, and a prior close to it. Certify w_T itself with:
#   pbprior export --run_dir DIR --classifier sgd --unlabelled test
ks: [0.75]
claims: [error]
data:
  source: mnist
network:
  class_path: pbprior.networks.FullyConnected
  init_args:
    hidden: [600]
sgd:
  learning_rate: 0.01
  target_error: 0.02
prior:
  kind: continued
  order: mirrored
  epochs: ${trainer.max_epochs}
  target_error: ${sgd.target_error}
  variances: [1.0e-8]
posterior:
  steps: 100
bound:
  inequality: catoni
monte_carlo:
  slack: 2.0e-4
trainer:
  max_epochs: 100
