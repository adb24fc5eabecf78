seed_everything: 0
ks:
- 0.0
- 0.5
delta: 0.05
pretrained: false
sgd:
  optimizer: adamw
  learning_rate: 0.03
  momentum: 0.9
  nesterov: false
  weight_decay: 0.05
  label_smoothing: 0.05
  schedule: one-cycle
  target_error: null
  augment:
    shift: 0
    rotate: 0.0
    scale: 0.0
    flip: false
  class_weight: null
  loss: null
  scheduler: null
  transform: null
  own_steps: true
prior:
  kind: ensemble
  variances: null
  epochs: 10
  min_steps: 40
  target_error: null
  learning_rate: null
  schedule: null
  order: fresh
  members: 3
  rank: 1
  floor: 1.0
  grid: paper
  per_tensor: true
posterior:
  start: prior
  train_mean: true
  steps: 100
  batch_size: 250
  learning_rate: 0.1
  initial_variance: 0.01
  temperature: 0.15
  parameters:
  - last layer
  warm_up: 0.0
  cross_entropy: 0.0
bound:
  inequality: catoni
  tau: null
  beta: null
monte_carlo:
  slack: 0.005
  max_trials: 500000
  share: 0.1
  block_size: 1
  relative_slack: 0.01
family_size: 3
certify: null
claims:
- error
- recall
- precision
headline: network
target:
  positive: null
  recall: null
  answered_error: null
  coverage: null
cuda_graphs: false
tuning: guessed
risk:
  kind: error
  k: null
  costs: null
  limit: null
  tolerance: null
  unit: null
by: null
data:
  source: table.csv
  root: null
  split_seed: 0
  batch_size: 128
  limit: null
  label: kind
  ignore: []
  categorical: []
  decimal: null
  encoding: null
  standardise: true
  image_size: null
  backbone: null
  split_order: hashed
  group: null
  sheet: null
  date_order: null
  case_sensitive: false
  workers: 0
  features: null
  cache: null
  random_labels: false
network:
  class_path: pbprior.networks.Tabular
  init_args:
    hidden:
    - 4
    dropout: null
    members: 4
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 10
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 25
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
