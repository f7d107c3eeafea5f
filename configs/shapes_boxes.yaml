# The default for the generated data `shapes_boxes`: a tiny detector from scratch.
# Float32 and SGD, so that two runs can be compared weight by weight.
preset: none
detector: fcos
backbone: small_cnn
image_size: 128
augment: [flip]
batch_size: 9
precision: float32
optimizer: sgd
lr: 0.02
clip_norm: 5
warmup_steps: 20
steps: 500
validate_every: 100
log_every: 10

vrex: {anneal_steps: 100}
mldg: {alpha: 0.005}

when:
  detector_weights:
    null:
      fcos:
        pyramid_channels: 32
        head_convs: 2
        norm_groups: 8
      faster_rcnn:
        pyramid_channels: 32
        anchor_sizes: [16, 32, 48, 64, 96]
        head_width: 128
        region_bins: 5
        train_candidates: 100
        train_proposals: 64
        sampled_regions: 32
        test_candidates: 100
        test_proposals: 64
  backbone:
    resnet18: &pretrained {freeze: 2, norm: frozen, lr: 0.005}
    resnet50: *pretrained
