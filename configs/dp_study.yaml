# A test of domain penalisation with the default detector, for `dg-keras sweep`. Every method has
# the same learning rate, and no test photo is looked at for its scale.
preset: detection_frozen
search_scale: false
leave_out_sources: false

sweep:
  seeds: 5
  algos: [erm, dp, groupdro]
