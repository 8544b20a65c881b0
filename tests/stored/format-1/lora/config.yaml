seed_everything: 0
time_budget: null
report: true
ckpt_path: null
format_version: 1
data:
  task: multiclass
  nested: top
  balance: none
  image_scale: 1.0
  batch_size: 8
  epoch_batches: null
  flip: true
  views: 2
  mixup: 0.0
  cutmix: 0.0
  num_workers: 0
  seed: null
  train: stripes
  val: 0.0
  test: null
  image_size:
  - 16
  - 16
  pixel_range: null
  augment: light
  progressive: []
  table:
    images: null
    path: null
    label: null
    group: null
    split: null
    delimiter: null
model:
  train_bn: false
  cache: true
  cache_limit: 20GB
  label_smoothing: 0.0
  loss_weight: 1.0
  scheduler_interval: auto
  ema: 0.0
  compile: false
  backbone: hf/example/miniature
  pretrained: true
  init_from: null
  loss: null
  extra_losses: []
  optimizer:
    class_path: torch.optim.AdamW
    init_args:
      lr: 0.02
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.01
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: null
  scheduler: cosine
  freeze:
    trainable: []
    frozen: []
    last_blocks: 0
    stages: []
    bn_stats: false
  head:
    hidden: []
    activation: relu
    dropout: 0.0
    norm: null
    pooling: auto
    features: all
    solve: true
    class_path: null
    init_args: {}
  rates:
    backbone: 1.0
    layer_decay: 1.0
    multipliers: {}
    warmup: 0.0
  lora:
    targets:
    - encoder.layer.1
    rank: 2
    alpha: 16.0
  distill:
    teacher: null
    weight: 1.0
    temperature: 2.0
    trust_code: false
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 3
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
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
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
