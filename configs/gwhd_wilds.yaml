# WILDS's Faster R-CNN recipe for the Global Wheat data.
preset: gwhd_faster_rcnn
lr: 0.00001
l2: 0.001
