# DomainBed's default ResNet-50 recipe, for a GPU.
preset: none
backbone: resnet50
freeze: none
norm: fixed_statistics
augment: [crop, flip, colour, grey]
val_fraction: 0.2
batch_size: 96 # 32 for each source domain
optimizer: adam
lr: 0.00005
steps: 5001
validate_every: 300
log_every: 20

mldg:
  alpha: 0.001
  first_order: true # as DomainBed's is

when:
  backbone:
    dinov2_small: {lr: 0.000005, mldg: {alpha: 0.00001}}
    dinov2_base: {lr: 0.000005, mldg: {alpha: 0.00001}}
    small_cnn: {norm: batch, image_size: 64, lr: 0.001, mldg: {alpha: 0.05}}
