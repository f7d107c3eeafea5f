# A slim detector on a fine-tuned ResNet-18, small enough to learn on a CPU.
# It is the default with a convolutional backbone, and for a detector that needs one.
preset: none
detector: fcos
backbone: resnet18
freeze: 2 # the stem and the first stage
norm: frozen
image_size: auto
tile: auto
augment: [flip, scale, colour]
batch_size: 4
precision: auto
optimizer: adam
lr: 0.0002
clip_norm: 10
schedule: cosine
warmup_steps: 30
# With tiles, an epoch takes as many crops from an image as its area holds, within tile_crops.
# Small data sets get min_steps, however many passes that is.
epochs: 8
min_steps: 300
log_every: 10
search_scale: true
leave_out_sources: auto

fish: {inner_steps: 4} # A batch holds no more domains.
vrex: {anneal_steps: 100} # Well within min_steps.
mldg: {alpha: 0.0005}

when:
  detector_weights:
    # Slimmer than torchvision's, unless a file brings its own sizes.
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
    # It has no pretrained weights to keep.
    small_cnn: {freeze: none, norm: batch, lr: 0.002}
  detector:
    yolov8: {lr: 0.002}
