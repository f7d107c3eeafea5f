"""Studies: sweeps over methods, domains and seeds, the combining of runs, and the report.

`sweeping` turns a `design` into a plan (`planner`, `plan_file`), and gives that to the `runner`.
`combining` makes a `combined_run`. `reporting` reads `records`, sorts them into `rows` by their
`likeness`, and makes an `outcome`, whose `scores` fill the `tables` and `charts` in all `formats`.
"""
