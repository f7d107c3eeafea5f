# DomainBed's protocol (Gulrajani and Lopez-Paz 2021), for `dg-keras sweep` on GPUs.
# Trial 0 has the defaults; the others draw from DomainBed's ranges.
# DomainBed's batch size is for each source domain, and ours for all. The preset's 96, and its range,
# are DomainBed's only with three sources. With five, as in DomainNet, add
#   --batch_size 160 --search 'batch_size=log_int(40, 155)'
preset: pacs_finetune
sampling: balanced # every method gets an equal share of each source domain

dann: {penalty: 1.0} # and cdann's
fishr: {anneal_steps: 1500}

when:
  algo:
    dann: {momentum: 0.5}
    cdann: {momentum: 0.5}

sweep:
  seeds: 3
  trials: 20
  search:
    lr: log(1e-5, 3.162e-4)
    batch_size: log_int(24, 135) # 8 to 45 for each of three source domains
    l2: log(1e-6, 1e-2)
    dropout: [0.0, 0.1, 0.5]
    mldg.beta: log(0.1, 10)
    groupdro.step_size: log(1e-3, 0.1)
    coral.penalty: log(0.1, 10)
    irm.penalty: log(0.1, 1e5)
    irm.anneal_steps: log_int(1, 10000)
    mmd.penalty: log(0.1, 10)
    vrex.penalty: log(0.1, 1e5)
    vrex.anneal_steps: log_int(1, 10000)
    mixup.alpha: log(0.1, 10)
    dann.penalty: log(0.01, 100) # and cdann's
    dann.discriminator_width: log_int(64, 1024)
    dann.discriminator_layers: [2, 3, 4]
    fish.meta_lr: [0.05, 0.1, 0.5]
    fishr.penalty: log(10, 1e4)
    fishr.anneal_steps: int(0, 5000)
    fishr.decay: uniform(0.9, 0.99)
    rsc.muted_features: uniform(0, 0.5)
    rsc.muted_examples: uniform(0, 0.5)
    miro.penalty: [0.001, 0.01, 0.1, 1] # from its paper, since DomainBed lacks it
