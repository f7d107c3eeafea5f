"""Predicting with a detector in memory, each photo at its own scale."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

from dg_keras.data.dataset import Example, group_by
from dg_keras.data.domains.side_table import Rows, areas_in
from dg_keras.data.io import images
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction, Scale
from dg_keras.errors import UserError
from dg_keras.predict.photos import Attempt, KnownPhoto
from dg_keras.predict.reference import Reference
from dg_keras.predict.scale import (
    Group,
    Plan,
    ScaledReader,
    SearchGroups,
    TrainingScale,
    scale_on_ground,
)

if TYPE_CHECKING:
    from dg_keras.predict.detector import BoxPredictor
    from dg_keras.predict.predictor import Predictor

CHUNK = 64  # The images that are predicted together, and the most answers that wait their turn.


class Scaler(ScaledReader):
    """Predicts with a detector in memory, and stores nothing: for scores and for `adapt`."""

    def __init__(
        self, predictor: "Predictor", training: TrainingScale, reference: Reference | None = None
    ) -> None:
        tile_span = predictor.tiling.span if predictor.tiling else None
        super().__init__(predictor.network.score_threshold, tile_span, training, reference)
        self.predictor = self.own_predictor = cast("BoxPredictor", predictor)
        self._box_side = training.recorded.box_side

    def at(self, sources: Sequence[Source], factor: float) -> Iterator[Attempt]:
        """Predict on photos at one scale."""
        named = {str(at): source for at, source in enumerate(sources)}
        return self.attempts(named, known=dict.fromkeys(named, Scale(factor, "given")))

    def by_name(self, examples: Sequence[Example], inputs: Any) -> dict[str, Prediction]:
        """Predict on a split's examples, each domain at the scale that it would get by itself."""
        from dg_keras.pipeline.inference_batches import raising_errors

        firsts: dict[str, int] = {}
        for position, example in enumerate(examples):
            firsts.setdefault(example.name, position)
        found: dict[str, Prediction] = {}
        for rows in group_by(firsts.values(), lambda row: examples[row].domain).values():
            named = {examples[row].name: inputs[row] for row in rows}
            known = self._on_ground(
                named, {examples[row].name: examples[row].fields for row in rows}
            )
            found |= zip(named, raising_errors(self.attempts(named, known=known)), strict=True)
        usual = [
            row
            for name, row in firsts.items()
            if self.is_usual(images.upright_size(inputs[row]), cast(Scale, found[name].scale))
        ]
        return self.predictor.within_limits(
            {name: found[name] for name in firsts},
            [examples[row] for row in usual],
            [inputs[row] for row in usual],
        )

    def attempts(
        self, named: Mapping[str, Source], known: Mapping[str, Scale] | None = None
    ) -> Iterator[Attempt]:
        """Predict on each photo in turn, at its own scale. A broken one gives its error.

        `known` holds the scales that are not to be searched for.
        """
        plans: dict[str, Plan] = dict(known or {})
        sizes, broken = {}, {}
        for name, source in named.items():
            try:
                sizes[name] = images.upright_size(source)
            except UserError as error:
                broken[name] = error
        groups = SearchGroups({n: sizes[n] for n in sizes if n not in plans}, named, {})
        searched: dict[Hashable, Group] = {}
        sampled: dict[str, KnownPhoto] = {}  # Their readings are used again.
        coming = iter(named)
        while names := list(islice(coming, CHUNK)):
            sound = [name for name in names if name in sizes]
            for name in (name for name in sound if name not in plans):
                if (key := groups.of(name, sizes[name])) not in searched:
                    photos = {n: KnownPhoto(named[n], sizes[n]) for n in groups.sample(key)}
                    chosen = self.of_group(list(photos.values()), len(groups.counts))
                    searched[key] = Group(chosen, groups.counts[key])
                    sampled |= photos if len(sampled) < CHUNK else {}
                plans[name] = searched[key]
            own = [sampled.pop(name, KnownPhoto(named[name], sizes[name])) for name in sound]
            found = iter(self.at_scales(own, [plans[name] for name in sound]))
            yield from (broken.get(name) or next(found) for name in names)

    def _on_ground(self, named: Mapping[str, Source], fields: Rows) -> dict[str, Scale]:
        """Give the scales that labelled images record. A fault leaves them to the search."""
        known: dict[str, Scale] = {}
        for name, source in named.items() if self.window.pixel_size else ():
            with suppress(UserError):
                area = areas_in({name: fields[name]}, name).get(name)
                scale = scale_on_ground(name, source, area, self.window, self._box_side)
                known |= {name: scale} if scale else {}
        return known
