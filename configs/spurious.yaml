# IRM's recipe for Colored MNIST (Arjovsky et al. 2019), on the generated data `spurious`: an MLP on
# the pixels, with all the data in every step. Only the pictures and the layers are smaller.
# No setting was chosen on the test domain, though IRM's authors chose theirs with theirs in view.
preset: none
dataset: spurious
freeze: all
hidden: [64, 64]
batch_size: 4000
optimizer: adam
lr: 0.00049
l2: 0.0022 # the gradient of their 0.0011 × the squared weights
steps: 501
# Source validation would choose the model that leans most on the colour, so the last one is kept.
val_fraction: 0
validate_every: 501
log_every: 10

irm: {penalty: 91257, anneal_steps: 190, rescale: true, halves: false}
# V-REx's code weighs the squared gap of two losses by 10,000 beside their sum.
vrex: {penalty: 20000, anneal_steps: 100, rescale: true}
# Fishr's paper keeps IRM's settings.
fishr: {penalty: 91257, anneal_steps: 190, rescale: true}
mldg: {alpha: 0.05}
mldg_gn: {beta: 1.0} # Only a small head learns.
dann: {discriminator_width: 64}

when:
  algo:
    # These compare every two examples of a batch.
    coral: &pairwise {batch_size: 400}
    dsn: *pairwise
    mmd: *pairwise
