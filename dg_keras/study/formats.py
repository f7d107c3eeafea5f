"""Tables as text for the terminal, Markdown and CSV. Names stay text in each."""

import csv
import io
import math
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from tabulate import tabulate

from dg_keras.data.io.text_files import as_cell
from dg_keras.pages.rendering import rendered
from dg_keras.study.charts import Figure, LinePanel
from dg_keras.study.outcome import Outcome
from dg_keras.study.scores import Score, Table, best_scores, scores_in

# SEAM A study's figures as plain data: the rows of report.csv, and `Report.figures`.


FIGURE_KEYS = (
    *("method", "fold", "split", "in_distribution", "quantity", "domain"),
    *("mean", "low", "high", "seeds", "by_seed", "verdict", "problem"),
    *("baseline", "images_low", "images_high", "selection", "detectable", "class"),
    "drawn_split",
)


def figure_data(outcome: Outcome, scores: Iterable[Score]) -> list[dict[str, Any]]:
    """A figure that several tables show is given once."""
    distinct = {
        (s.method, s.fold, s.split, s.quantity, s.domain, s.class_name, s.metric): s for s in scores
    }
    selections, is_drawn = cache(outcome.selections), cache(outcome.is_drawn)
    return [
        _figure(score, selections(score.method, score.fold)) | {"drawn_split": is_drawn(score.fold)}
        for score in distinct.values()
    ]


def _figure(score: Score, selections: list[str]) -> dict[str, Any]:
    low, high = (score.estimate and score.estimate.interval) or (None, None)
    is_bounded = score.over_images and math.isfinite(score.over_images[0])
    images_low, images_high = (is_bounded and score.over_images) or (None, None)
    quantity: str = score.quantity
    if score.metric.key:  # So that a filter on the task's own quantities meets no other metric.
        quantity = score.metric.key + "_difference" * (quantity == "difference")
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
        "verdict": score.verdict if score.quantity == "difference" else None,
        "problem": score.problem,
        "baseline": score.baseline,
        "images_low": images_low,
        "images_high": images_high,
        "selection": " ".join(selections) or None,
        "detectable": score.detectable,
        "class": score.class_name,
    }


TERMINAL_WIDTH = 100
# An underscore inside a word is plain text in Markdown. A colon or @ could start a link.
_MARKDOWN_MARKS = re.compile(
    r"[\\`*\[\]<>|&~$#@]|:(?=//)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )"
)


def visible(value: object) -> str:
    """With line breaks and terminal codes spelled out."""
    text = str(value)
    return text if text.isprintable() else "".join(map(_visible_character, text))


def _visible_character(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]


def as_terminal(title: str, summary: Sequence[str], tables: Iterable[Table]) -> str:
    remarks = (_wrapped([f"* {line}"], indent="  ") for line in summary[1:])
    blocks, said = ["\n".join([_wrapped([f"{title}: {summary[0]}"]), *remarks])], set[str]()
    for table in tables:
        if not table.is_detail:
            heads, *rows = grid_of(table, visible)
            sides = sides_of(table, "left", "right")
            grid = tabulate(rows, heads, disable_numparse=True, colalign=sides)
            notes = [note for note in table.notes if note not in said]
            blocks += [visible(table.title), grid, _wrapped(notes)]
            said.update(notes)
    return "\n\n".join(filter(None, blocks))


def as_markdown(
    title: str, summary: Sequence[str], tables: Iterable[Table], plots: Mapping[str, Figure]
) -> str:
    """`plots` holds figures by the files that show them."""
    blocks = [f"# {_markdown(title)}", *map(_markdown, summary)]
    for table in tables:
        heads, *rows = grid_of(table, _markdown)
        lines = [f"| {' | '.join(row)} |" for row in (heads, sides_of(table, "---", "---:"), *rows)]
        blocks += [f"## {_markdown(table.title)}", "\n".join(lines), *map(_markdown, table.notes)]
    for name, plot in plots.items():
        blocks += [f"## {plot.title}", f"![{plot.caption}]({name})"]
    return "\n\n".join(blocks) + "\n"


def as_csv(figures: Iterable[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    rows = ([_csv_cell(figure[column]) for column in FIGURE_KEYS] for figure in figures)
    csv.writer(text, lineterminator="\n").writerows([FIGURE_KEYS, *rows])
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


def _markdown(text: object) -> str:
    return _MARKDOWN_MARKS.sub(r"\\\g<0>", visible(text))


def grid_of(table: Table, escape: Callable[[object], str]) -> list[list[str]]:
    return [[escape(cell) for cell in row] for row in (table.heads, *table.rows)]


def sides_of(table: Table, left: str, right: str) -> list[str]:
    return [left if at in table.text_columns else right for at in range(len(table.heads))]


def _wrapped(notes: Iterable[str], indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(TERMINAL_WIDTH, subsequent_indent=indent)
    return "\n".join(wrapper.fill(visible(note)) for note in notes)


# SEAM Tables as LaTeX, which every engine compiles whatever the names in them.


MOST_WAITING_TABLES = 16
"""LaTeX stops if too many floats wait for a page."""
FEW_COLUMNS, HEAD_WIDTH, LONG_TEXT = 5, 12, 45
"""Longer heads and cells are wrapped, as they would shrink their table beyond reading."""
_INTERVAL = re.compile(r"[-+][\d.]+ to [-+][\d.]+")
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi mathit{o} pi rho "
    "varsigma sigma tau upsilon phi chi psi omega"
)
_LETTERS = {chr(at): f"$\\{name}$" for at, name in enumerate(_GREEK.split(), start=0x3B1)}
_MARKS = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}  # After \\, these would be its arguments.
    | _LETTERS
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "→": r"$\to$",
    }
)
# What pdfLaTeX's default fonts have: most of two blocks of Latin letters, and some marks.
_MISSING_LATIN = "ÐðÞþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲųſ"
_KNOWN = (
    rf"[ -~±°µ§→\u2013\u2014\u2018\u2019\u201c\u201d…\u03b1-\u03c9]|(?![{_MISSING_LATIN}])[À-ſ]"
)
_FOREIGN = re.compile(rf"((?:(?!{_KNOWN}).)+)")
_FITTING = (
    r"\providecommand{\dgfit}[1]{\sbox0{#1}%",
    r"\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi",
    r"\ifdim\dimexpr\ht0+\dp0>.7\textheight\sbox0{\resizebox*{!}{.7\textheight}{\usebox0}}\fi",
    r"\usebox0}",
)
_FALLBACK = r"\providecommand{\dgtext}[2]{\ifdefined\Umathcode#1\else#2\fi}"


def as_latex(title: str, summary: Sequence[str], tables: Sequence[Table]) -> str:
    """The summary is printed beneath the first table, since it says how the rows differ."""
    lines = []
    best = best_scores(scores_in(tables))
    remarks = [*summary, *["The best score in each comparison is bold."] * bool(best)]
    for number, table in enumerate(tables):
        if number and not number % MOST_WAITING_TABLES:
            lines += ["", r"\clearpage"]
        lines += ["", r"\begin{table}[htbp]", r"\centering", *_table(table, best)]
        if notes := [*table.notes, *(() if number else remarks)]:
            lines += [r"\par\smallskip\footnotesize\raggedright", *map(_escaped, notes)]
        lines.append(r"\end{table}")
    head = [f"% {visible(title)}", r"% Needs \usepackage{booktabs,graphicx}.", *_FITTING]
    if any(r"\dgtext" in line for line in lines):
        head += ["% XeLaTeX and LuaLaTeX print the first argument, and pdfLaTeX the second."]
        head += [_FALLBACK]
    return "\n".join([*head, *lines]) + "\n"


def _table(table: Table, best: set[Score]) -> list[str]:
    def cell(content: object) -> str:
        text = _escaped(content)
        if isinstance(content, str) and len(content) > LONG_TEXT:
            return rf"\parbox[t]{{22em}}{{\raggedright {text}\strut}}"
        return rf"{{\bfseries\boldmath {text}}}" if content in best else text

    sides, grid = sides_of(table, "l", "r"), grid_of(table, cell)
    if len(sides) > FEW_COLUMNS:
        grid[0] = list(map(_head, table.heads, sides))
    heads, *rows = [" & ".join(row) + r" \\" for row in grid]
    return [
        rf"\caption{{{_escaped(table.title)}.}}",
        r"\smallskip",
        rf"\dgfit{{\begin{{tabular}}{{{''.join(sides)}}}",
        *(r"\toprule", heads, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
    ]


def _head(text: str, side: str) -> str:
    lines = textwrap.wrap(visible(text), HEAD_WIDTH, break_long_words=False, break_on_hyphens=False)
    stack = r"\\".join(map(_escaped, lines))
    return (
        rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{stack}\end{{tabular}}" if lines[1:] else stack
    )


def _escaped(text: object) -> str:
    # macOS spells an accent in a folder's name as a character of its own, which TeX cannot place.
    parts = _FOREIGN.split(unicodedata.normalize("NFC", visible(text)))
    parts[0::2] = (re.sub("-(?=-)", "-{}", part.translate(_MARKS)) for part in parts[0::2])
    parts[1::2] = (rf"\dgtext{{{part}}}{{{''.join(map(_spelt, part))}}}" for part in parts[1::2])
    escaped = "".join(parts)
    is_figure = text.estimate if isinstance(text, Score) else _INTERVAL.fullmatch(str(text))
    return escaped.replace("-", "$-$") if is_figure else escaped


def _spelt(character: str) -> str:
    """A letter without its accents, or else its code point."""
    base = unicodedata.normalize("NFD", character)[0]
    return (
        base
        if base.isascii() and base.isalpha()
        else rf"{{[}}U+{ord(character):04X}]\hspace{{0pt}}"
    )


# SEAM A figure of line charts as an SVG file of its own, for a paper or a manual.


MOST_COLUMNS = 3
_MARGIN, _LINE, _LETTER, _SWATCH = 12, 20, 7, 30
"""In pixels. Text cannot be measured here, so a letter is taken to be wide."""


def as_svg(figure: Figure) -> str:
    # XML has no way to hold a control character.
    colours = {visible(name): colour for name, colour in figure.colours.items()}
    panels = [
        (visible(heading), _printable(panel))
        for heading, own in figure.groups.items()
        for panel in own
        if isinstance(panel, LinePanel)
    ]
    columns = min(len(panels), 2 if len(panels) == 4 else MOST_COLUMNS)
    width = 2 * _MARGIN + columns * LinePanel.WIDTH
    legend, x, y = [], _MARGIN, _MARGIN + _LINE
    for name in colours:
        length = _SWATCH + _LETTER * len(name)
        if x > _MARGIN and x + length > width:
            x, y = _MARGIN, y + _LINE
        legend.append((x, y, name))
        x += length
    top, pitch = y + _LINE + _MARGIN, LinePanel.HEIGHT + 2 * _LINE
    places = [
        (_MARGIN + at % columns * LinePanel.WIDTH, top + at // columns * pitch, heading, panel)
        for at, (heading, panel) in enumerate(panels)
    ]
    return rendered(
        "figure.svg",
        title=figure.title,
        width=width,
        height=top + math.ceil(len(panels) / columns) * pitch,
        margin=_MARGIN,
        colours=colours,
        legend=legend,
        places=places,
    )


def _printable(panel: LinePanel) -> LinePanel:
    curves = {visible(name): curve for name, curve in panel.curves.items()}
    return replace(panel, title=visible(panel.title), curves=curves)
