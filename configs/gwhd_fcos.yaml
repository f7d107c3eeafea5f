# The domain penalisation paper's recipe for FCOS, for a GPU. The paper starts from COCO:
# set detector_weights to the result of `dg-keras convert`, or only the backbone is pretrained.
preset: none
dataset: gwhd
detector: fcos
backbone: resnet50
freeze: 2 # the stem and the first stage
norm: frozen
image_size: 1024
batch_size: 4
optimizer: adam
lr: 0.0001
epochs: 12
log_every: 20
search_scale: false

dp:
  literal: true

# torchvision's limit, though some images hold 190 heads.
fcos: {max_detections: 100}
faster_rcnn: {max_detections: 100}

when:
  backbone:
    small_cnn: {freeze: none, norm: batch, lr: 0.002}
