# The presets of the runs that record none, where today's differ. Only migrate.py reads this file.
# Before you change a preset that is not here, copy it in: tests/released checks that.

best:
  preset: classification
  backbone: siglip_base
  text_pull: auto

classification:
  preset: none
  backbone: dinov2_small
  freeze: all
  scale_features: true
  batch_size: 192
  optimizer: adam
  lr: 0.003
  l2: 0.001
  epochs: 10
  min_steps: 1000
  validate_every: 100
  log_every: 20
  mldg:
    alpha: 2.0
    log_inner_step: true
  mldg_gn: {beta: 1.0}
  when:
    freeze:
      all: {}
      other:
        norm: fixed_statistics
        augment: [crop, flip, colour, grey]
        batch_size: 24
        lr: 0.00002
        l2: 0.0
        mldg: {alpha: 0.0001, log_inner_step: false}
        mldg_gn: {beta: 0.0001}
    backbone:
      small_cnn:
        freeze: none
        norm: batch
        image_size: 64
        lr: 0.003
        augment: [crop, flip, colour, grey]
        batch_size: 48
        l2: 0.0001
        mldg: {alpha: 0.05, log_inner_step: false}
        mldg_gn: {beta: 0.01}

detection:
  preset: none
  detector: fcos
  backbone: resnet18
  freeze: 2
  norm: frozen
  image_size: auto
  augment: [flip, scale, colour]
  batch_size: 4
  precision: auto
  optimizer: adam
  lr: 0.0002
  clip_norm: 10
  schedule: cosine
  warmup_steps: 30
  epochs: 8
  min_steps: 300
  log_every: 10
  fish: {inner_steps: 4}
  vrex: {anneal_steps: 100}
  mldg: {alpha: 0.0005}
  when:
    detector_weights:
      null:
        fcos:
          pyramid_channels: 128
          head_convs: 2
        faster_rcnn:
          pyramid_channels: 128
          head_width: 256
          train_candidates: 600
          train_proposals: 300
          sampled_regions: 128
          region_positive_fraction: 0.5
          test_candidates: 600
          test_proposals: 400
    backbone:
      small_cnn: {freeze: none, norm: batch, lr: 0.002}
    detector:
      yolov8: {lr: 0.002}

detection_frozen:
  preset: none
  detector: fcos
  backbone: dinov2_small
  freeze: all
  image_size: auto
  augment: [flip]
  views: 2
  batch_size: 4
  precision: auto
  optimizer: adam
  lr: 0.002
  weight_decay: 0.05
  clip_norm: 10
  schedule: cosine
  warmup_steps: 30
  epochs: 10
  min_steps: 1000
  validate_every: 250
  log_every: 10
  choose_threshold: sources
  fish: {inner_steps: 4}
  mldg: {alpha: 0.005}
  mldg_gn: {beta: 0.01}
  when:
    algo:
      mixup: {cache_prefix: true}
    detector_weights:
      null:
        fcos:
          pyramid_channels: 64
          head_convs: 2
          norm_groups: 16
          distance_activation: softplus
          giou_weight: 2
          nms_iou: 0.4
        faster_rcnn:
          pyramid_channels: 64
          head_width: 256
          train_candidates: 600
          train_proposals: 300
          sampled_regions: 128
          region_positive_fraction: 0.5
          test_candidates: 600
          test_proposals: 400
    freeze:
      all: {}
      other: {lr: 0.00005}
    lora:
      0: {}
      other: {freeze: 11, lr: 0.001}

dp_study:
  preset: detection_frozen
  image_size: 256
  epochs: 8
  validate_every: 140
  sweep:
    seeds: 5
    algos: [erm, groupdro, dp, mldg, coral]
    arm:
      dp_literal: {algo: dp, dp.literal: true}

gwhd_fcos:
  preset: none
  dataset: gwhd
  detector: fcos
  backbone: resnet50
  freeze: 2
  norm: frozen
  image_size: 1024
  batch_size: 4
  optimizer: adam
  lr: 0.0001
  epochs: 12
  log_every: 20
  dp:
    literal: true
  fcos: {max_detections: 100}
  faster_rcnn: {max_detections: 100}
  when:
    backbone:
      small_cnn: {freeze: none, norm: batch, lr: 0.002}
