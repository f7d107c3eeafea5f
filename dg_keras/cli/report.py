"""Print a study's table, and write it as an HTML page, Markdown, LaTeX and CSV.

    dg-keras report DIR [DIR ...] [--out DIR] [--baseline NAME] [--nopictures]

DIR is a sweep's folder, finished or not, or any folder of run folders. The rows of several make
one table. The files are report.html, report.md, report.tex and report.csv.
"""

import logging

from absl import flags as absl_flags

from dg_keras.errors import UserError

log = logging.getLogger(__name__)


def define(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_string(
        "out",
        None,
        "Where to write the files. Default: into DIR if there is one, and nowhere for several.",
        flag_values=flags,
    )
    define_contents(flags)


def define_contents(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_string(
        "baseline",
        None,
        "The row that the others are compared with. Default: erm, or else the first.",
        flag_values=flags,
    )
    absl_flags.DEFINE_bool(
        "pictures",
        True,
        "Show the worst mistakes as pictures. With --nopictures the page holds no image of the "
        "data, so that it can be shared where the data cannot.",
        flag_values=flags,
    )


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> int:
    if not arguments:
        raise UserError("Name one folder or more: dg-keras report DIR.")
    from dg_keras.study.reporting import report

    found = report(arguments, out=flags.out, baseline=flags.baseline, pictures=flags.pictures)
    print(found)
    if found.folder:
        log.info("\nWrote %s, and beside it .md, .tex and .csv.", found.folder / "report.html")
    else:
        log.info("\nAdd --out DIR to write this as a page, Markdown, LaTeX and CSV.")
    return 0
