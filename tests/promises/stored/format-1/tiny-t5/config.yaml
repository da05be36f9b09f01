# Written by mxla each time this run starts.
model:
  layers: 1
  pattern: null
  plugins: []
  attention_ratio: null
  mlp_ratio: null
  width: 8
  heads: 2
  kv_heads: null
  head_size: null
  mlp_width: 8
  vocab_size: 266
  norm: rms
  zero_centered_norm: false
  norm_epsilon: 1.0e-05
  qk_norm: false
  attention_scale: null
  activation: geglu_tanh
  bias: false
  qkv_bias: false
  mlp_bias: null
  positions: relative
  max_positions: null
  rotary:
    base: 10000.0
    fraction: 1.0
    interleaved: false
    scaling: none
    factor: 1.0
    original_positions: 8192
    low_frequency_factor: 1.0
    high_frequency_factor: 4.0
    beta_fast: 32.0
    beta_slow: 1.0
    mscale: 1.0
    mscale_all_dim: 0.0
  latent: null
  moe: null
  mamba:
    heads: null
    head_size: 64
    groups: 8
    state: 128
    conv_width: 4
    conv_bias: true
    bias: null
    chunk: 128
    min_step: 0.001
    max_step: 0.1
  bert: null
  encoder:
    layers: 1
    seq_len: 32
    buckets: 32
    max_distance: 128
    start_token: 257
  retro: null
  vision: null
  mtp_layers: 0
  mtp_loss: 0.1
  window: null
  tied_head: false
  head_bias: false
  head_scale: 1.0
  dropout: 0.0
  attention_dropout: 0.0
  init_std: 0.3
  scaled_init: true
data:
  paths:
  - /tmp/tmpvir8h9qy/sentences.jsonl
  weights: []
  validation_paths: []
  validation_weights: []
  validation_fraction: 0.02
  split: null
  order: native
  samples: null
  packing: true
  isolate_documents: true
  reset_positions: null
  mask_end_loss: false
  tokenizer: bytes
  end_token: null
  added_tokens: []
  chat_template: null
  token_pattern: null
  text_key: null
  text_unit: file
  quoted_fields: true
  add_start: true
  add_end: true
  skip_bad_lines: false
  image_folder: null
  masking:
    probability: 0.15
    short_probability: 0.1
    longest_span: null
    whole_words: true
    sentinels: 8
train:
  steps: 3
  seq_len: 16
  batch_size: 4
  micro_batch_size: null
  rampup: null
  seed: 0
  loss_average: token
  frozen: []
  recompute: none
  scan_layers: null
  cuda_graphs: true
  deterministic: false
  time_limit_minutes: null
  stop_every: null
  max_skipped: 10
  skip_steps: []
  rerun_suspects: false
  rerun_steps: []
optimizer:
  name: adamw
  muon:
    momentum: 0.95
    nesterov: true
    iterations: 5
    rms: 0.2
  lr: 0.02
  initial_lr: 0.0
  min_lr: null
  embedding_lr: null
  embedding_min_lr: null
  warmup_steps: 1
  decay_steps: 6
  schedule: cosine
  wsd_steps: null
  wsd_shape: linear
  beta1: 0.9
  beta2: 0.95
  epsilon: 1.0e-08
  clip_norm: 1.0
  weight_decay: 0.1
  decayed:
  - matrix
  - embedding
  - adapter
  - convolution
  final_weight_decay: null
  weight_decay_shape: linear
  weight_decay_steps: null
lora: null
parallel:
  data: 1
  fsdp: 1
  tensor: 1
  sequence: true
  tensor_overlap: 1
  vision_tensor: null
  context: 1
  context_exchange: null
  pipeline: 1
  pipeline_chunks: 1
  pipeline_schedule: 1f1b
  pipeline_split: flops
  first_stage_layers: null
  last_stage_layers: null
  stage_layers: []
  pipeline_overlap: false
  expert: 1
  expert_tensor: null
  dispatcher: all_to_all
  expert_buffer: 1.25
  gather_bucket_mib: 1024
  reduce_bucket_mib: 1024
  sites: 1
  across_sites: data
cluster:
  join_seconds: 300.0
  wait_seconds: 3600.0
  step_seconds: null
  probe_every: 200
precision:
  compute: null
  reduce: null
  moments: float32
  master: float32
  fp8:
    recipe: current
    backward: null
    history: 1024
    margin: 0
    first_layers: 0
    last_layers: 0
    gather: false
  loss_scale:
    initial: 65536.0
    dynamic: true
    window: 1000
    hysteresis: 2
    min: 1.0
offload:
  optimizer: false
  activations: []
kernels:
  attention: auto
  encoder: auto
  moe: auto
  mamba: auto
checkpoint:
  every: 1000
  keep: 3
  keep_every: null
  folder: null
  resume_step: null
  start_from: null
  vision_from: null
  take_over: weights
eval:
  every: 0
  batches: 8
log:
  every: 1
  profile_steps: []
  tensorboard: false
  wandb: null
