# @package _global_
# fairseq's recipe for IWSLT14 German to English, which used one GPU. Set data.dir.
defaults:
  - override /model: transformer_iwslt
  - override /data: parallel
  - override /optim: noam

name: iwslt14
data:
  pairs: [de-en]
  vocab_size: 10000
optim:
  lr: 0.0005
  warmup_steps: 4000
  clip_norm: 0
  weight_decay: 0.0001
checkpoint:
  every: 2000
  keep: 10  # each validation saves twice, so this allows `translate --average 5`
train:
  steps: 50000
  batch_tokens: 4096
  label_smoothing: 0.1
  log_every: 100
  valid_every: 2000
  beam: 5
  length_penalty: 1.0
