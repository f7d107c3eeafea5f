# The default for PACS: a linear head on frozen DINOv2-small.
# All four folds share it; it was chosen on source validation.
preset: classification
steps: 1000
