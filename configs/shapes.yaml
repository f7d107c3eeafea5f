# The default for the generated data `shapes`: a small CNN from scratch.
# Float32 and SGD, so that two runs can be compared weight by weight.
preset: none
backbone: small_cnn
image_size: 48
batch_size: 48
precision: float32
optimizer: sgd
lr: 0.02
l2: 0.0005
steps: 300
validate_every: 50
log_every: 10

fishr: {anneal_steps: 100}
vrex: {anneal_steps: 100}
mldg: {alpha: 0.05}
mldg_gn: {beta: 0.01} # Few weights learn, so their squared norm is small.

when:
  backbone:
    resnet18: &pretrained
      freeze: all
      scale_features: true
      image_size: 112
      mldg: {alpha: 2.0}
      mldg_gn: {beta: 1.0}
    resnet50: *pretrained
    dinov2_small: *pretrained
    dinov2_base: *pretrained
