"""Other people's figures for the named data sets. They stand in a table of their own."""

from collections.abc import Iterator, Sequence

from dg_keras.data.named import domainbed, pacs
from dg_keras.data.splits.schemes import ID_SCHEME, OOD_SCHEME
from dg_keras.study.outcome import Outcome
from dg_keras.study.rows import ORACLE_MARK
from dg_keras.study.tables import Table

TITLE = "Published results, in % (not run here)"
ORACLE_TITLE = "Published results with oracle selection, in % (not run here)"
_APART = "These come from other people's code and protocols, so no difference from them is tested."
_WIDELY_TRAINED = ("DINOv2", "SigLIP")
_PRETRAINING = (
    "These runs use {}, which saw far more pretraining data than the published rows' ImageNet "
    "models did. The distance between them says nothing about a method."
)

_MLDG_PAPER = ("AlexNet, fine-tuned", "Li et al. 2018")
_BLOG = ("ResNet-18, frozen", "MLDG reproduction blog")
_DOMAINBED = ("ResNet-50, fine-tuned", "DomainBed")
_PACS = (
    ("D-MTAE", *_MLDG_PAPER, "60.27", "58.65", "91.12", "47.86", "64.48"),
    ("Deep-All (ERM)", *_MLDG_PAPER, "64.91", "64.28", "86.67", "53.08", "67.24"),
    ("DSN", *_MLDG_PAPER, "61.13", "66.54", "83.25", "58.58", "67.37"),
    ("AlexNet+TF", *_MLDG_PAPER, "62.86", "66.97", "89.50", "57.51", "69.21"),
    ("MLDG", *_MLDG_PAPER, "66.23", "66.88", "88.00", "58.96", "70.01"),
    ("MLP (ERM)", *_BLOG, "69.27", "52.01", "89.61", "33.72", "61.15"),
    ("MLDG", *_BLOG, "71.75", "48.30", "95.74", "38.94", "63.68"),
    ("ERM", *_DOMAINBED, "84.7", "80.8", "97.2", "79.3", "85.5"),
    ("MLDG, first order", *_DOMAINBED, "85.5", "80.1", "97.4", "76.6", "84.9"),
    ("SWAD", "ResNet-50, fine-tuned", "SWAD paper", "", "", "", "", "88.1"),
)

_BENCHMARKS = {
    "vlcs": {
        "ERM": "97.7 64.3 73.4 74.6 77.5",
        "CORAL": "98.3 66.1 73.4 77.5 78.8",
        "MLDG, first order": "97.4 65.2 71.0 75.3 77.2",
    },
    "office_home": {
        "ERM": "61.3 52.4 75.8 76.6 66.5",
        "CORAL": "65.3 54.4 76.5 78.4 68.7",
        "MLDG, first order": "61.5 53.2 75.0 77.5 66.8",
    },
    "terra_incognita": {
        "ERM": "49.8 42.1 56.9 35.7 46.1",
        "CORAL": "51.6 42.2 57.0 39.8 47.6",
        "MLDG, first order": "54.2 44.3 55.6 36.9 47.7",
    },
    "domain_net": {
        "ERM": "58.1 18.8 46.7 12.2 59.6 49.8 40.9",
        "CORAL": "59.2 19.7 46.6 13.4 59.8 50.1 41.5",
        "MLDG, first order": "59.1 19.1 45.8 13.4 59.6 50.2 41.2",
    },
}
"""Each domain and the mean, with training-domain validation: DomainBed's 2020_10_06_7df6f06."""
_ORACLE = {
    "pacs": {
        "ERM": "86.5 81.3 96.2 82.7 86.7",
        "CORAL": "86.6 81.8 97.1 82.7 87.1",
        "MLDG, first order": "87.0 82.5 96.7 81.2 86.8",
    },
    "vlcs": {
        "ERM": "97.6 67.9 70.9 74.0 77.6",
        "CORAL": "97.3 67.5 71.6 74.5 77.7",
        "MLDG, first order": "97.1 66.6 71.5 75.0 77.5",
    },
    "office_home": {
        "ERM": "61.7 53.4 74.1 76.2 66.4",
        "CORAL": "64.8 54.1 76.5 78.2 68.4",
        "MLDG, first order": "60.5 54.2 75.0 76.7 66.6",
    },
    "terra_incognita": {
        "ERM": "59.4 49.3 60.1 43.2 53.0",
        "CORAL": "60.4 47.2 59.3 44.4 52.8",
        "MLDG, first order": "59.2 49.0 58.4 41.4 52.0",
    },
    "domain_net": {
        "ERM": "58.6 19.2 47.0 13.2 59.9 49.8 41.3",
        "CORAL": "59.2 19.9 47.4 14.0 59.8 50.4 41.8",
        "MLDG, first order": "59.3 19.6 46.8 13.4 60.1 50.4 41.6",
    },
}
"""The same figures, with test-domain validation."""

_WHEAT_PAPER = ("Faster R-CNN, ResNet-50", "Domain penalisation paper")
_WHEAT_HEADS = ("official", f"{ID_SCHEME} (in-distribution)", OOD_SCHEME)
_WHEAT = (
    ("ERM", *_WHEAT_PAPER, "51.2", "63.3", "49.6"),
    ("GroupDRO", *_WHEAT_PAPER, "47.9", "", ""),
    ("DP", *_WHEAT_PAPER, "52.6", "66.7", "52.7"),
)
_WHEAT_NOTE = (
    'Test ADA, from "Domain penalisation for improved Out-of-Distribution Generalisation", '
    "on WILDS's own splits. With FCOS, it puts DP 1.4 above ERM on the official scheme."
)


def published_tables(outcome: Outcome) -> Iterator[Table]:
    dataset, heads, text = outcome.dataset.casefold(), ("method", "backbone", "source"), (0, 1, 2)
    title = ORACLE_TITLE if outcome.is_oracle else TITLE
    if dataset == "pacs" and set(outcome.folds) <= set(pacs.DOMAINS):
        notes = [_APART, *_pretraining_notes(outcome)]
        rows = _domainbed_rows(outcome) if outcome.is_oracle else _PACS
        yield Table(title, (*heads, *pacs.DOMAINS, "mean"), rows, notes, text)
    elif dataset in _BENCHMARKS:
        domains = (benchmark := domainbed.BENCHMARKS[dataset]).counts
        if set(outcome.folds) <= set(domains):
            notes = [_APART, *_edition_notes(benchmark), *_copy_notes(outcome, benchmark)]
            notes += _pretraining_notes(outcome)
            yield Table(title, (*heads, *domains, "mean"), _domainbed_rows(outcome), notes, text)
    elif dataset == "gwhd" and outcome.schemes and not outcome.is_oracle:
        yield Table(TITLE, (*heads, *_WHEAT_HEADS), _WHEAT, [_WHEAT_NOTE, _APART], text)


def _domainbed_rows(outcome: Outcome) -> Sequence[Sequence[str]]:
    """Take DomainBed's rows whose models were selected as the study's were."""
    figures, mark = (_ORACLE, ORACLE_MARK) if outcome.is_oracle else (_BENCHMARKS, "")
    own = figures[outcome.dataset.casefold()]
    return [(name + mark, *_DOMAINBED, *values.split()) for name, values in own.items()]


def _edition_notes(benchmark: domainbed.Benchmark) -> list[str]:
    if not benchmark.papers_counts:
        return []
    then, now = (sum(own.values()) for own in (benchmark.papers_counts, benchmark.counts))
    return [f"They were measured on {then:,} images. Today's download gives {now:,}."]


def _copy_notes(outcome: Outcome, benchmark: domainbed.Benchmark) -> list[str]:
    """Note a test domain that lacks its usual number of images, as the console once did."""
    unusual = []
    for fold in outcome.folds:
        for run in outcome.unadapted(fold)[:1]:
            splits = filter(None, map(run.split, outcome.splits(fold)))
            scored = sum(split.counts.get(fold, 0) for split in splits)
            if scored not in (benchmark.counts[fold], (benchmark.papers_counts or {}).get(fold)):
                unusual.append(f"{scored:,} images of {fold}, not {benchmark.counts[fold]:,}")
    return [f"These runs' data is not the usual: {'; '.join(unusual)}."] if unusual else []


def _pretraining_notes(outcome: Outcome) -> list[str]:
    firsts = [run.stored for name in outcome.methods for run in outcome.chosen(method=name)[:1]]
    used = [own.config.backbone for own in firsts if own and own.recorded.inputs == "images"]
    names = [name for name in _WIDELY_TRAINED if name.casefold() in " ".join(used).casefold()]
    return [_PRETRAINING.format(" and ".join(names))] if names else []
