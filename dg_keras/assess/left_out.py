"""How far a detector's totals were off on domains that were left out of training.

That is all that can be said of a total which nobody has checked. The figures come from what the
run stored, so neither its data nor its network is needed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from dg_keras.data.dataset import group_by
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.metrics.detection import DEFAULT_THRESHOLD, count_above
from dg_keras.runs.results import LEFT_OUT, read_image_scores
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import task_named
from dg_keras.tasks.task import Thresholds

FEWEST_OBJECTS = 10  # With fewer, a total's error in per cent is mostly chance.


class DomainTotal(NamedTuple):
    """The objects in one domain's scored images: by its labels, and by the model."""

    domain: str
    split: str
    """`test`, `val`, or `LEFT_OUT` for a source that a run without it counted."""
    images: int
    true: int
    predicted: int

    @property
    def error(self) -> float | None:
        """The model's excess as a share of the true total, or None if the objects are too few."""
        if self.true and max(self.true, self.predicted) >= FEWEST_OBJECTS:
            return self.predicted / self.true - 1
        return None


@dataclass(frozen=True)
class LeftOutErrors:
    """A run's totals on the domains that it scored, of which it trained on some or none."""

    totals: Sequence[DomainTotal]
    trained_on: Set[str]
    threshold: float
    """The threshold that the totals were counted by."""
    scale_searched: bool
    """Whether any domain was read at a scale that a search found on its images."""
    biases: Sequence[float] = ()
    """The excess per image in each left-out domain whose true total the run did not store."""

    @classmethod
    def of_run(
        cls, folder: RunFolder, results: Mapping[str, Any], trained_on: Set[str], threshold: float
    ) -> "LeftOutErrors":
        """Read a run's totals: at `threshold` if its files allow that, and else at its own."""
        own, splits = threshold_of(results), results["splits"]
        owns: dict[str, Thresholds] = dict.fromkeys(splits, own)
        if folds := results.get(LEFT_OUT):
            splits, owns[LEFT_OUT] = {**splits, LEFT_OUT: folds["scores"]}, folds["thresholds"]
        scored = [(split, *item) for split in splits for item in splits[split]["domains"].items()]
        searched = any(entry.get("scale_searched") for _, _, entry in scored)
        if threshold != own or not all("boxes" in entry for _, _, entry in scored):
            for wanted in dict.fromkeys([threshold, own]):
                with suppress(UserError, OSError, KeyError):  # Results get shared without them.
                    # The folds' own thresholds stand for the run's.
                    asked = owns if wanted == own else dict.fromkeys(splits, wanted)
                    totals = [t for s in splits for t in _recounted(folder, s, owns[s], asked[s])]
                    return cls(_by_domain(totals), trained_on, wanted, searched)
        totals, biases = [], []
        for split, domain, entry in scored:
            images, bias = entry["count"], entry["metrics"]["count_bias"]
            if "boxes" in entry:
                true = entry["boxes"]["true"]
                totals.append(DomainTotal(domain, split, images, true, true + round(bias * images)))
            elif domain not in trained_on:
                biases.append(bias)
        return cls(_by_domain(totals), trained_on, own, searched, biases)

    @property
    def domains(self) -> list[DomainTotal]:
        """The left-out domains, from the most undercounted on. Those with few objects come last."""
        left_out = (
            total
            for total in self.totals
            if total.split == LEFT_OUT or total.domain not in self.trained_on
        )
        return sorted(left_out, key=lambda total: math.inf if total.error is None else total.error)

    @property
    def errors(self) -> list[float]:
        return [total.error for total in self.domains if total.error is not None]

    def as_json(self, predicted: int | None) -> dict[str, Any]:
        """Give `total.left_out`. `predicted` is this site's total, if the errors bear on it."""
        found: dict[str, Any] = {"domain_count": len(self.errors), "threshold": self.threshold}
        if len(self.errors) > 1:
            found |= {"error_low": self.errors[0], "error_high": self.errors[-1]}
            if predicted and not self._are_alike:
                found["total_low"], found["total_high"] = self._implied(predicted)
        rows = [total._asdict() | {"error": total.error} for total in self.domains]
        return found | {"scale_searched": self.scale_searched, "domains": rows}

    def in_words(self, predicted: int | None) -> list[str]:
        """Say how far off the totals were, and what that would make of the total `predicted`."""
        errors = self.errors
        if not errors:
            return [self._without_errors()]
        if len(errors) == 1:
            return self._of_one_domain(predicted)
        first = f"At {len(errors):,} sites that {self._who} never trained on, its totals "
        if self._are_alike:
            second = "That gives no range: a site that is unlike those can be much further off."
            return [f"{first}were each {off_by(errors[0])}.", second]
        first += f"ran from {off_by(errors[0])} to {off_by(errors[-1])}."
        if predicted:
            low, high = self._implied(predicted)
            totals = f"at {low:,} or more" if high is None else f"between {low:,} and {high:,}"
            first += f" Errors like those would put the true total here {totals}."
        # Among n + 1 sites of one kind, any is as likely as another to be the lowest or highest.
        outside = 2 / (len(errors) + 1)
        return [
            first,
            f"A new site can fall outside that range. With {len(errors):,} sites to go by, expect "
            f"that at about {max(outside, 0.01):.0%} of similar ones.",
        ]

    @property
    def _are_alike(self) -> bool:
        """Whether the errors are so close that their range would pass for an exact total."""
        return off_by(self.errors[0]) == off_by(self.errors[-1])

    @property
    def _who(self) -> str:
        has_folds = any(total.split == LEFT_OUT for total in self.domains)
        return "the model, or a trial version of it," if has_folds else "the model"

    def _implied(self, predicted: int) -> tuple[int, int | None]:
        """Undo the largest error and the least. Where nothing was found, no total is too high."""
        low, high = (_true_total(predicted, self.errors[at]) for at in (-1, 0))
        return low or predicted, high

    def _of_one_domain(self, predicted: int | None) -> list[str]:
        only, (error,) = self.domains[0], self.errors
        first = (
            f"At one site that {self._who} never trained on, {only.domain}, its total was "
            f"{off_by(error)}."
        )
        if predicted and (true := _true_total(predicted, error)):
            first += f" The same error here would make the true total {true:,}."
        second = "One site gives no range: a new site can be further off, or off the other way."
        if only.split == "val":
            second += " That site also served to tune the model, which may flatter it."
        return [first, second]

    def _without_errors(self) -> str:
        unknown = "so nothing shows how far off a total can be at a new site."
        if self.biases:
            least, most = (f"{bias:+.1f}" for bias in (min(self.biases), max(self.biases)))
            where = f"{len(self.biases):,} sites" if len(self.biases) > 1 else "one site"
            return (
                f"At {where} that the model never trained on, its count per image was off by "
                f"{least if least == most else f'{least} to {most}'} on average. The run does not "
                "hold the true totals, so that cannot be put in per cent. A new site can be "
                "further off."
            )
        if self.domains:
            return f"The sites that the model never trained on hold too few objects, {unknown}"
        text = f"The run holds no counts from a site that the model never trained on, {unknown}"
        if (error := _sum_of(self.totals).error) is not None:
            text += (
                f" On other images from its training sites, its total was {off_by(error)}. A new "
                "site can be much further off."
            )
        return text


def threshold_of(results: Mapping[str, Any]) -> float:
    return results.get("counting", {}).get("threshold", DEFAULT_THRESHOLD)


def off_by(error: float) -> str:
    """Word a total's error, such as "12% too few"."""
    if abs(error) < 0.005:
        return "under 1% off"
    return f"{abs(error):,.0%} too {'many' if error > 0 else 'few'}"


def _true_total(predicted: int, error: float) -> int | None:
    return round(predicted / (1 + error)) if error > -1 else None


def _recounted(
    folder: RunFolder, split: str, own: Thresholds, wanted: Thresholds
) -> Iterator[DomainTotal]:
    """Count each image's stored boxes by the threshold `wanted`. They were scored by `own`."""
    scores = read_image_scores(folder, split)
    if scores is None or scores.count_errors is None:
        raise UserError(f"The run does not hold the counts of its split {split}.")
    said = task_named("detection").read_predictions(folder.predictions / f"{split}.csv")
    cuts = {name: (_in(name, own), _in(name, wanted)) for name in map(str, set(scores.domains))}
    for lower in {asked for used, asked in cuts.values() if asked < min(used, DEFAULT_THRESHOLD)}:
        if _may_lack_boxes(list(said.values()), lower):
            raise UserError(f"The run does not hold every box that scores above {lower}.")
    for name, domain, excess in zip(scores.names, scores.domains, scores.count_errors, strict=True):
        found, (used, asked) = said[name].scores, cuts[domain]
        true = count_above(found, used) - int(excess)
        yield DomainTotal(str(domain), split, 1, true, count_above(found, asked))


def _in(domain: str, thresholds: Thresholds) -> float:
    return thresholds[domain] if isinstance(thresholds, Mapping) else thresholds


def _may_lack_boxes(stored: Sequence[Prediction], threshold: float) -> bool:
    """Tell whether a limit on boxes, which the fullest images have met, cut any that count."""
    most = max(len(each.scores) for each in stored)
    fullest = (each.scores for each in stored if len(each.scores) == most)
    return any(scores.min(initial=1) > threshold for scores in fullest)


def _by_domain(totals: Sequence[DomainTotal]) -> list[DomainTotal]:
    grouped = group_by(totals, lambda total: (total.domain, total.split == LEFT_OUT))
    return [_sum_of(own) for own in grouped.values()]


def _sum_of(totals: Sequence[DomainTotal]) -> DomainTotal:
    """Add up totals. A domain that has any part in validation is not a test domain."""
    splits = {total.split for total in totals}
    return DomainTotal(
        domain=totals[0].domain if totals else "",
        split=splits.pop() if splits in ({"test"}, {LEFT_OUT}) else "val",
        images=sum(total.images for total in totals),
        true=sum(total.true for total in totals),
        predicted=sum(total.predicted for total in totals),
    )
