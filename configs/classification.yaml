# The default for a user's own classification data: a linear head on frozen DINOv2-small.
preset: none
backbone: dinov2_small
freeze: all
frozen_precision: auto
# Centred and brought to one length, so that lr and alpha suit any backbone's features.
scale_features: true
batch_size: 192
optimizer: adam
lr: 0.003
l2: 0.001
epochs: 10
min_steps: 1000
validate_every: 100
log_every: 20
leave_out_sources: auto

mldg:
  alpha: 0.5 # With 2, the inner step overshoots where a few directions dominate the features.
  log_inner_step: true
mldg_gn: {beta: 1.0} # Only a head learns, so the squared norm is small.

when:
  freeze:
    all:
      # Validation is of known sites, and would pick too sharp a head.
      average: ema
      prefer_last: true
      # The search starts from each key's first candidate, and keeps it on a tie.
      choose:
        views: [null, 3]
        augment: [[crop, flip, stain, camera, colour, grey]]
        view_spread: [4, 2]
        l2: [0.01, 0.03, 0.1, 0.001]
        sampling: [balanced, uniform]
        balance_classes: [true, false]
    # Fine-tuning needs far smaller steps than a head does.
    other:
      norm: fixed_statistics
      fold_attention: true
      augment: [crop, flip, colour, grey]
      batch_size: 24
      lr: 0.00002
      l2: 0.0
      mldg: {alpha: 0.0001, log_inner_step: false}
      mldg_gn: {beta: 0.0001}
  backbone:
    # It has no pretrained weights to freeze.
    small_cnn:
      freeze: none
      norm: batch
      average: none
      prefer_last: false
      image_size: 64
      lr: 0.003
      augment: [crop, flip, colour, grey]
      batch_size: 48
      l2: 0.0001
      mldg: {alpha: 0.05, log_inner_step: false}
      mldg_gn: {beta: 0.01}
