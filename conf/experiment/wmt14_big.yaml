# @package _global_
# The big recipe of Vaswani et al. (2017), which used 8 GPUs. Set data.dir.
defaults:
  - override /model: transformer_big
  - override /data: parallel
  - override /optim: noam

name: wmt14_big
data:
  pairs: [en-de]
  vocab_size: 37000
optim:
  lr: 0.000494  # (width * warmup_steps) ** -0.5
  warmup_steps: 4000
  clip_norm: 0
checkpoint:
  every: 2000
  keep: 40  # each validation saves twice, so this allows `translate --average 20`
train:
  steps: 300000
  batch_tokens: 25000
  label_smoothing: 0.1
  log_every: 100
  valid_every: 2000
  beam: 4
  length_penalty: 0.6
