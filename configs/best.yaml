# The most accurate classification recipe: the preset `classification`, on the joined features of
# SigLIP and DINOv2. Each is strong where the other is weak.
preset: classification
backbone: siglip_base+dinov2_small
