# The recipe of the MLDG authors' public code: an MLP on fixed ResNet-18 features.
preset: none
backbone: resnet18
freeze: all
hidden: [512]
batch_size: 192 # 64 for each source domain
optimizer: sgd
lr: 0.0005
momentum: 0.9
l2: 0.00005
steps: 45001
schedule: step
decay_every: 15000
decay_factor: 0.1
validate_every: 500
log_every: 100

mldg:
  alpha: 0.5
  beta: 1.0
  sum_meta_train: true
# The paper gives its variants the same values.
mldg_gc: {alpha: 0.5}
mldg_gn: {beta: 1.0}

when:
  backbone:
    # Their alpha suits ResNet-18's features; DINOv2's are several times as long.
    dinov2_small: {scale_features: true}
    dinov2_base: {scale_features: true}
    small_cnn:
      freeze: none
      image_size: 64
      lr: 0.005
      steps: 3000
      mldg: {alpha: 0.05}
      mldg_gc: {alpha: 0.05}
