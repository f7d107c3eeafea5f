# The default for a user's own detection data: a light FCOS on frozen DINOv2-small, whose maps are
# cached. It was chosen on source domains left out: docs/results.md has the trials of its views and
# taps. Gains below are points of ADA on one seed, so under 2 may be chance. Not taken: lora=8 (+2.5,
# but two blocks then run at every step), and flips at test time (+1.3, at twice the time).
preset: none
detector: fcos # Faster R-CNN lost 9.4 on People-Art, though its AP50 was 4.6 higher.
backbone: dinov2_small # dinov2_base gained 2.6 on People-Art, but its maps take 3.1 times as long.
freeze: all
frozen_precision: auto
image_size: auto # 384 px for 256 gained 1.5 on People-Art, and 5.4 of AP50.
tile: auto
augment: [flip, zoom, stain, camera]
views: 2 # each image as it is, and as another site might show it
min_views: 30 # From five photos of wheat, 40 views gained 3 points of F1 over 10.
map_bits: auto
batch_size: 4
precision: auto
optimizer: adam
lr: 0.002
weight_decay: 0.05
clip_norm: 10
schedule: cosine
warmup_steps: 30
epochs: 16
min_steps: 1000
validate_every: auto
prefer_last: true
log_every: 10
choose_threshold: sources # On wheat, the count's MAE was 6.0; chosen on one field alone, 10.0.
search_scale: true
leave_out_sources: auto

fish: {inner_steps: 4} # A batch holds no more domains.
mldg: {alpha: 0.005}
mldg_gn: {beta: 0.01} # Few weights learn, so their squared norm is small.

when:
  algo:
    mixup: {cache_prefix: true} # It blends the maps: to blend pixels would leave nothing to cache.
  detector:
    # It takes the place of fcos for points, and learns sooner.
    heatmap: {min_steps: 300, heatmap: {channel_dropout: 0.4}}
  backbone:
    dinov2_small: {tapped_blocks: [2, 5, 8, 11]} # Early blocks place small objects.
  detector_weights:
    # Unless a file brings its own.
    null:
      fcos:
        pyramid_channels: 64
        head_convs: 2
        norm_groups: 16
        distance_activation: softplus # With giou_weight 2, it gained 4.7 on wheat.
        giou_weight: 2
        nms_iou: 0.4 # It gained 3.6 over 0.6 on wheat.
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
    # A pretrained block needs far smaller steps than a new head does. The last one must be tapped.
    other: {lr: 0.00005, tapped_blocks: []}
  lora:
    0: {}
    other: {freeze: 11, lr: 0.001, tapped_blocks: []}
