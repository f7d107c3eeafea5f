"""A report's tables as terminal text, Markdown, CSV and LaTeX. Names stay text in each."""

import csv
import io
import math
import re
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from tabulate import tabulate

from dg_keras.data.io.text_files import as_cell
from dg_keras.pages.rendering import visible
from dg_keras.study.charts import Figure
from dg_keras.study.outcome import Outcome
from dg_keras.study.scores import Score
from dg_keras.study.tables import Table, scores_in

TERMINAL_WIDTH = 100
# An underscore inside a word is plain text in Markdown. A colon or @ could start a link.
_MARKDOWN_MARKS = re.compile(
    r"[\\`*\[\]<>|&~$#@]|:(?=//)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )"
)


def as_terminal(title: str, summary: Sequence[str], tables: Iterable[Table]) -> str:
    """Lay out the summary and the main tables. A note that several tables have is given once."""
    remarks = [_wrapped(f"* {line}", indent="  ") for line in summary[1:]]
    blocks = ["\n".join([_wrapped(f"{title}: {summary[0]}"), *remarks])]
    said: set[str] = set()
    for table in tables:
        if not table.is_detail:
            heads, *rows = _grid(table, visible)
            sides = _sides(table, "left", "right")
            grid = tabulate(rows, heads, disable_numparse=True, colalign=sides)
            notes = "\n".join(_wrapped(note) for note in table.notes if note not in said)
            blocks += [visible(table.title), grid, notes]
            said.update(table.notes)
    return "\n\n".join(filter(None, blocks))


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(visible(text), TERMINAL_WIDTH, subsequent_indent=indent)


def _grid(table: Table, escape: Callable[[object], str]) -> list[list[str]]:
    return [[escape(cell) for cell in row] for row in (table.heads, *table.rows)]


def _sides(table: Table, left: str, right: str) -> list[str]:
    return [left if at in table.text_columns else right for at in range(len(table.heads))]


def as_markdown(
    title: str, summary: Sequence[str], tables: Iterable[Table], plots: Mapping[str, Figure]
) -> str:
    """Write every table as Markdown. `plots` holds figures by the files that show them."""
    blocks = [f"# {_markdown(title)}", *map(_markdown, summary)]
    for table in tables:
        heads, *rows = _grid(table, _markdown)
        lines = [f"| {' | '.join(row)} |" for row in (heads, _sides(table, "---", "---:"), *rows)]
        blocks += [f"## {_markdown(table.title)}", "\n".join(lines), *map(_markdown, table.notes)]
    for name, plot in plots.items():
        blocks += [f"## {plot.title}", f"![{plot.caption}]({name})"]
    return "\n\n".join(blocks) + "\n"


def _markdown(text: object) -> str:
    return _MARKDOWN_MARKS.sub(r"\\\g<0>", visible(text))


def figure_data(outcome: Outcome, scores: Iterable[Score]) -> list[dict[str, Any]]:
    """Turn scores into the rows of report.csv. One that several tables show is given once.

    Figures are fractions, or objects for counts. An empty `fold` is the mean over unseen domains.
    `low` and `high` bound the interval over seeds, and `images_low` and `images_high` a
    difference's over images. `detectable` is infinite if the images are too few to show any gain.
    """
    once = {
        (s.method, s.fold, s.split, s.quantity, s.domain, s.class_name, s.metric): s for s in scores
    }
    selections, is_drawn = cache(outcome.selections), cache(outcome.is_drawn)
    searched = cache(outcome.searched_scale)
    return [
        _figure(s, selections(s.method, s.fold), is_drawn(s.fold))
        | {"scale_searched": searched(s.method, s.fold)}
        for s in once.values()
    ]


def _figure(score: Score, selections: list[str], is_drawn: bool) -> dict[str, Any]:
    low, high = (score.estimate and score.estimate.interval) or (None, None)
    images_low = images_high = None
    if score.over_images and math.isfinite(score.over_images[0]):
        images_low, images_high = score.over_images
    is_difference = score.quantity == "difference"
    quantity: str = score.quantity
    if score.metric.key:  # So that a filter on the task's own quantities meets no other metric.
        quantity = f"{score.metric.key}_difference" if is_difference else score.metric.key
    return {
        "method": score.method,
        "fold": score.fold,
        "split": score.split,
        "in_distribution": score.in_distribution and score.quantity != "gap",
        "quantity": quantity,
        "domain": score.domain,
        "mean": score.estimate and score.estimate.mean,
        "low": low,
        "high": high,
        "seeds": len(score.by_seed),
        "by_seed": dict(score.by_seed),
        "verdict": score.verdict if is_difference else None,
        "problem": score.problem,
        "baseline": score.baseline,
        "images_low": images_low,
        "images_high": images_high,
        "selection": " ".join(selections) or None,
        "detectable": score.detectable,
        "class": score.class_name,
        "drawn_split": is_drawn,
    }


def as_csv(figures: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    rows = [map(_csv_cell, figure.values()) for figure in figures]
    csv.writer(text, lineterminator="\n").writerows([figures[0].keys(), *rows])
    return text.getvalue()


def _csv_cell(value: object) -> str:
    match value:
        case None:
            return ""
        case str():
            return as_cell(visible(value))
        case float():
            return f"{value:z.6f}"
        case dict():
            return " ".join(f"{seed}={_csv_cell(each)}" for seed, each in value.items())
    return str(value).lower()


MOST_WAITING_TABLES = 16  # LaTeX stops if too many floats wait for a page.
# Longer heads and cells are wrapped, as they would shrink their table beyond reading.
FEW_COLUMNS, HEAD_WIDTH, LONG_TEXT = 5, 12, 45
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi mathit{o} pi rho "
    "varsigma sigma tau upsilon phi chi psi omega"
)
_TEXT_COMMANDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "`": "asciigrave"}
_TEXT_COMMANDS |= {"<": "less", ">": "greater", "|": "bar", "'": "quotesingle"}
_LATEX_MARKS = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}  # After \\, these would be its arguments.
    | {mark: f"\\text{name}{{}}" for mark, name in _TEXT_COMMANDS.items()}
    | {chr(at): f"$\\{name}$" for at, name in enumerate(_GREEK.split(), start=0x3B1)}
    | {'"': r"\texttt{\char34}", "±": r"$\pm$", "→": r"$\to$"}
)
# What pdfLaTeX's default fonts have: most of two blocks of Latin letters, and some marks.
_MISSING_LATIN = "ÐðÞþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲųſ"
_IN_FONTS = (
    rf"[ -~±°µ§→\u2013\u2014\u2018\u2019\u201c\u201d…\u03b1-\u03c9]|(?![{_MISSING_LATIN}])[À-ſ]"
)
_NOT_IN_FONTS = re.compile(rf"((?:(?!{_IN_FONTS}).)+)")
_PREAMBLE = r"""% Needs \usepackage{booktabs,graphicx}.
\providecommand{\dgfit}[1]{\sbox0{#1}%
\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi
\ifdim\dimexpr\ht0+\dp0>.7\textheight\sbox0{\resizebox*{!}{.7\textheight}{\usebox0}}\fi
\usebox0}"""
_FALLBACK = r"""% XeLaTeX and LuaLaTeX print the first argument, and pdfLaTeX the second.
\providecommand{\dgtext}[2]{\ifdefined\Umathcode#1\else#2\fi}"""


def as_latex(title: str, summary: Sequence[str], tables: Sequence[Table]) -> str:
    """Write tables that every engine compiles. The summary stands beneath the first.

    The escapes use only what pdfLaTeX's default fonts have, with no further package. Any other
    letter is printed without its accents, or as `[U+5C0F]`; XeLaTeX and LuaLaTeX print it as it is.
    """
    lines, best, remarks = [], _best_scores(scores_in(tables)), list(summary)
    if best:
        remarks.append("The best score in each comparison is bold.")
    for number, table in enumerate(tables):
        if number and not number % MOST_WAITING_TABLES:
            lines += ["", r"\clearpage"]
        lines += ["", r"\begin{table}[htbp]", r"\centering", *_latex_table(table, best)]
        if notes := [*table.notes, *(() if number else remarks)]:
            lines += [r"\par\smallskip\footnotesize\raggedright", *map(_latex, notes)]
        lines.append(r"\end{table}")
    if any(r"\dgtext" in line for line in lines):
        lines.insert(0, _FALLBACK)
    return "\n".join([f"% {visible(title)}", _PREAMBLE, *lines]) + "\n"


def _best_scores(scores: Iterable[Score]) -> set[Score]:
    """Find the scores that no other row beats, to the digits shown, and that have a rival."""
    contests = defaultdict(list)
    for score in scores:
        competes = not (score.stands_apart or score.finds_nothing)
        if competes and score.estimate and score.quantity in ("mean", "worst", "domain"):
            shown = float(score.metric.text(score.estimate.mean))
            contest = (score.fold, score.split, score.quantity, score.domain, score.metric)
            contests[contest].append((-shown if score.metric.lower_is_better else shown, score))
    best = set()
    for rivals in contests.values():
        if len({score.method for _, score in rivals}) > 1:
            top = max(merit for merit, _ in rivals)
            best |= {score for merit, score in rivals if merit == top}
    return best


def _latex_table(table: Table, best: set[Score]) -> list[str]:
    def cell(content: object) -> str:
        text = _latex(content)
        if isinstance(content, str) and len(content) > LONG_TEXT:
            return rf"\parbox[t]{{22em}}{{\raggedright {text}\strut}}"
        return rf"{{\bfseries\boldmath {text}}}" if content in best else text

    sides, grid = _sides(table, "l", "r"), _grid(table, cell)
    if len(sides) > FEW_COLUMNS:
        grid[0] = list(map(_latex_head, table.heads, sides))
    heads, *rows = [" & ".join(row) + r" \\" for row in grid]
    start = [rf"\caption{{{_latex(table.title)}.}}", r"\smallskip"]
    start.append(rf"\dgfit{{\begin{{tabular}}{{{''.join(sides)}}}")
    return [*start, r"\toprule", heads, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}"]


def _latex_head(text: str, side: str) -> str:
    lines = textwrap.wrap(visible(text), HEAD_WIDTH, break_long_words=False, break_on_hyphens=False)
    stack = r"\\".join(map(_latex, lines))
    if len(lines) < 2:
        return stack
    return rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{stack}\end{{tabular}}"


def _latex(text: object) -> str:
    # macOS spells an accent in a folder's name as a character of its own, which TeX cannot place.
    parts = _NOT_IN_FONTS.split(unicodedata.normalize("NFC", visible(text)))
    parts[0::2] = (re.sub("-(?=-)", "-{}", part.translate(_LATEX_MARKS)) for part in parts[0::2])
    parts[1::2] = (rf"\dgtext{{{part}}}{{{''.join(map(_in_ascii, part))}}}" for part in parts[1::2])
    escaped = "".join(parts)
    is_interval = re.fullmatch(r"[-+][\d.]+ to [-+][\d.]+", str(text))
    if is_interval or (isinstance(text, Score) and text.estimate):
        return escaped.replace("-", "$-$")
    return escaped


def _in_ascii(character: str) -> str:
    """Spell a letter without its accents, or else give its code point."""
    base = unicodedata.normalize("NFD", character)[0]
    if base.isascii() and base.isalpha():
        return base
    return rf"{{[}}U+{ord(character):04X}]\hspace{{0pt}}"
