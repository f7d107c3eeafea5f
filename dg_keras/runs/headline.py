"""The sentences that lead a trained run's table: what to expect somewhere new."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from dg_keras.errors import counted
from dg_keras.metrics.scoring import shortlist

FEW_IMAGES = 20
"""A domain with fewer scored images may well be the worst by chance."""
Domains = Mapping[str, Mapping[str, Any]]


def headline(
    results: Mapping[str, Any], left_out: Mapping[str, Any] | None, metric: str
) -> Iterator[str]:
    """Yield the paragraphs. There are none unless `train` wrote the results.

    Args:
        left_out: the results' `left_out_sources`, if they have that.
        metric: the leading one, in words.
    """
    if sentences := [*_expectation(results, left_out, metric)]:
        yield " ".join(sentences)
    if settings := results.get("chosen", {}).get("settings"):
        listed = ", ".join(f"{key}={_as_typed(value)}" for key, value in settings.items())
        yield f"Chosen by leaving sources out: {listed}."


def _expectation(
    results: Mapping[str, Any], left_out: Mapping[str, Any] | None, metric: str
) -> Iterator[str]:
    if not (left_out or "trained_on" in results):
        return
    met = set(results.get("trained_on", ()))
    val = results["splits"].get("val", {}).get("domains", {})
    held_out = _with_values({name: own for name, own in val.items() if name not in met})
    if left_out and left_out["mean"] is not None:
        yield from _of_folds(left_out, metric, results["steps"], met)
    elif met and held_out:
        values = [domain["value"] for domain in held_out.values()]
        summary = {"mean": fmean(values), "worst": min(values)}
        if held_out.keys() == _with_values(val).keys():
            summary = results["splits"]["val"]  # F1's includes false alarms in empty domains.
        yield from _figures(summary, held_out, metric)
        yield (
            f"That is from {counted(len(held_out), 'validation domain')} that the model never "
            "trained on. Validation also tuned the model, which may flatter it."
        )
        yield from _on_few_images(held_out)
    elif len(met) == 1:
        but = ", but for the test below" if results["unseen"] else ""
        yield f"With one source domain, nothing is known of new sites{but}."
    elif left_out:
        yield "The sources that were left out hold no objects, so they give no score to expect."
    elif "chosen" not in results:
        yield "No source was left out to show what to expect elsewhere: see --leave_out_sources."
    if "val" in results["in_distribution"] and not (met and held_out):
        yield "Validation is of known sites, and so usually promises more than a new one gives."


def _of_folds(left_out: Mapping[str, Any], metric: str, steps: int, met: set[str]) -> Iterator[str]:
    domains, folds = _with_values(left_out["scores"]["domains"]), left_out["folds"]
    yield from _figures(left_out, domains, metric)
    sources = counted(len(left_out["domains"]), "source domain")
    how = " in turn" if len(folds) > 1 else ""
    if max(map(len, folds)) > 1:
        how = f", in {counted(len(folds), 'group')}"
    yield f"That is from leaving {sources} out of training{how}."
    if left_out.get("steps", steps) < steps:
        yield f"Those runs took {left_out['steps']:,} steps for {steps:,}, so this may do better."
    if (share := left_out.get("least_share", 1)) <= 0.5:
        part = f"only {share:.0%}" if share >= 0.01 else "under 1%"
        yield f"One such run had {part} of the training images, which may lower the figure."
    if unshared := left_out.get("unshared_classes"):
        yield f"Counted as missed, for want of examples in other sources: {shortlist(unshared, 5)}."
    if others := sorted(met - left_out["domains"].keys()):
        yield f"Not left out: {shortlist(others, 5)}."
    yield from _on_few_images(domains)


def _figures(summary: Mapping[str, Any], domains: Domains, metric: str) -> Iterator[str]:
    first = f"Somewhere new, expect about {summary['mean']:.1%} {metric}"
    if len(domains) == 1:
        yield f"{first}, as at {next(iter(domains))}. One site gives no range."
    else:
        worst = _worst(domains)
        yield f"{first}, and {summary['worst']:.1%} at a site as hard as the worst, {worst}."


def _on_few_images(domains: Domains) -> Iterator[str]:
    worst = _worst(domains)
    if (count := domains[worst]["count"]) >= FEW_IMAGES:
        return
    yield f"The score of {worst} rests on {counted(count, 'image')}, so it may be chance."
    if large := {name: own for name, own in domains.items() if own["count"] >= FEW_IMAGES}:
        lowest = large[_worst(large)]["value"]
        yield f"The worst of those with {FEW_IMAGES} or more had {lowest:.1%}."


def _worst(domains: Domains) -> str:
    return min(domains, key=lambda name: domains[name]["value"])


def _with_values(domains: Domains) -> Domains:
    """Drop the domains that have no objects, and so no F1."""
    return {name: own for name, own in domains.items() if own["value"] is not None}


def _as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_typed, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)
