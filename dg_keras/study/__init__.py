"""Studies: sweeps over methods, domains and seeds, the combining of runs, and the report.

`sweeping` reads a `design`, turns its `arms` into a plan (`planner`, `plan_file`), and gives that
to the `runner`. `combining` makes a `combined_run` of `members`. `reporting` reads `records` into
`rows` and an `outcome`, whose `scores` fill the `tables`, `charts` and `summary` in all `formats`.
"""
