# A test of domain penalisation that fits a CPU, for `dg-keras sweep`: a plainer form of the default
# detector on small images, with the paper's batch.
# Every method has the same learning rate.
preset: detection_frozen
image_size: 256
tile: false
augment: [flip]
tapped_blocks: []
map_bits: 16
epochs: 8
prefer_last: false
validate_every: 140
search_scale: false

sweep:
  seeds: 5
  algos: [erm, groupdro, dp, mldg, coral]
  arm:
    dp_literal: {algo: dp, dp.literal: true}
