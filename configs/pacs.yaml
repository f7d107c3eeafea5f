# The default for PACS: a linear head on frozen DINOv2-small.
preset: classification
steps: 1000
