# The default for a user's own detection data: a light FCOS on frozen DINOv2-small, whose maps are
# cached. It was chosen on source domains left out.
preset: none
detector: fcos
backbone: dinov2_small
freeze: all
image_size: auto
augment: [flip]
views: 2 # each image and its mirror image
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

fish: {inner_steps: 4} # A batch holds no more domains.
mldg: {alpha: 0.005}
mldg_gn: {beta: 0.01} # Few weights learn, so their squared norm is small.

when:
  algo:
    mixup: {cache_prefix: true} # It blends the maps: to blend pixels would leave nothing to cache.
  detector_weights:
    # Unless a file brings its own.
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
    # A pretrained block needs far smaller steps than a new head does.
    other: {lr: 0.00005}
  lora:
    0: {}
    other: {freeze: 11, lr: 0.001}
