"""Tables as LaTeX, which every engine compiles whatever the names in them."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence

from dg_keras.report.scores import Score, best_scores
from dg_keras.report.table_contents import Table, scores_in
from dg_keras.report.text_formats import grid_of, sides_of, visible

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
