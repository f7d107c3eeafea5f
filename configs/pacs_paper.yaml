# The MLDG paper's recipe: all of AlexNet, fine-tuned, for a GPU. It needs ImageNet weights:
#   dg-keras convert alexnet-owt-7be5be79.pth --out alexnet.keras
#   dg-keras train --config pacs_paper --backbone alexnet.keras --algo mldg --unseen sketch
preset: none
backbone: alexnet
freeze: none
batch_size: 64
optimizer: sgd
lr: 0.0005
steps: 15000
schedule: step
decay_every: 15000
decay_factor: 0.96
# The paper does not give these three; they are from the authors' code.
momentum: 0.9
l2: 0.00005
validate_every: 500

mldg:
  alpha: 0.0005
  beta: 1.0
# The paper gives its variants the same values.
mldg_gc: {alpha: 0.0005}
mldg_gn: {beta: 1.0}

when:
  backbone:
    small_cnn: {image_size: 64, lr: 0.005, mldg: {alpha: 0.05}, mldg_gc: {alpha: 0.05}}
