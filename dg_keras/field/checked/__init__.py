"""A few images checked by hand give a corrected total, or an accuracy, with a 95% interval.

    check = HandCheck(named, classes, out, "count", checked=..., side_csv=..., total_by=...)
    findings = check.against(predicted)

Make the `HandCheck` before predicting: it reads the user's files, so that a fault in them shows
before the slow work, and writes nothing. `named` has each image's source. The fourth argument is
the column that people fill in, `"count"` or `"label"`; the keywords take their flags' values as
they come, None included.

`predicted` maps the name of each image that could be read to its label, or to its number of
objects by class, such as `Counter(item.labels)`. Call `against` with or without `checked`: it
writes `to_check.csv`, never over one that holds answers, and `estimates.csv`. Of its `Findings`:

- `entries` go into the JSON as they are. For counts there is always `total`, with `predicted`;
  `checked` adds `estimate`, `low` and `high`. For labels there is always `class_shares`;
  `checked` adds `accuracy`, with `basis: "checked"`, which replaces any estimate without labels.
  Either may have `groups`, a list; and `checked`, which describes the sample.
- `sentences` say the result, `warnings` what weakens it, and `requests` what to do next with the
  files. All are plain text, and none is logged here.
- `sample` names the images that were checked; or, without `checked`, those that were drawn.
- `table` is for a page: rows of text for the site, its groups and its classes, the header first.
  It is empty when it would say no more than the sentences.
- `files` are those written, by kind.

Nothing here needs TensorFlow.
"""

from dg_keras.field.checked.hand_check import Findings, HandCheck

__all__ = ["Findings", "HandCheck"]
