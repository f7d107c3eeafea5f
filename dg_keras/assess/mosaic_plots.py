"""The plots of `--plots` as groups: a mosaic's patches, cut along the plots' edges.

Hand counts are of whole patches, and a plot holds a piece of each that it touches. The model's
objects are in the plot that holds their centre, as in `predict`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras.assess.estimates import Group, PairedAnswers, Pieces
from dg_keras.assess.sample import levels_of, numbered
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.geo.map_files import MapFiles
from dg_keras.geo.mosaic import Patch

PLOT, OUTSIDE = "plot", "(outside the plots)"


class CutSite(NamedTuple):
    pieces: Pieces
    groups: dict[Group, list[int]]
    """The pieces of each plot, and of the ground outside them."""
    areas: dict[Group, float]
    """The square metres of each that have data."""
    warnings: list[str]


class MosaicPlots:
    """Reads the plots, and refuses them unless they lie on the mosaics that `named` was cut from.

    `columns` are those of `--total_by`, which keep apart the mosaics of different days.
    """

    def __init__(self, path: Path, named: Mapping[str, Any], columns: Sequence[str]) -> None:
        self._patches = {name: each for name, each in named.items() if isinstance(each, Patch)}
        mosaics = {patch.mosaic_name: patch.mosaic for patch in self._patches.values()}
        photos = {name: each for name, each in named.items() if name not in self._patches}
        maps = MapFiles(photos | mosaics, (), plots=path)
        assert maps.counts
        self._counts, self._warnings = maps.counts, maps.warnings
        if PLOT in map(str.casefold, columns):
            raise UserError(
                "--plots names each plot, so leave the column `plot` out of --total_by."
            )

    def cut(
        self,
        names: Sequence[str],
        groups: Sequence[Group],
        answers: PairedAnswers,
        found: Mapping[str, Prediction],
    ) -> CutSite:
        """Cut the images, each in one of `groups`. `found` has the objects of each patch."""
        plots = self._counts.plots.each
        uses = Counter(plot.name for plot in plots)
        titles = [
            plot.name if uses[plot.name] == 1 else f"{plot.name} (feature {number})"
            for number, plot in enumerate(plots, start=1)
        ]
        fullest = Counter[str]()
        for each in self._patches.values():
            fullest[each.mosaic_name] = max(fullest[each.mosaic_name], each.filled)
        image, extent, predicted, keys = list[int](), [], [], []
        members = defaultdict[tuple[Group, int], list[int]](list)
        areas = defaultdict[tuple[Group, int], float](float)
        for at, (name, group) in enumerate(zip(names, groups, strict=True)):
            patch = self._patches.get(name)
            whole = patch.filled / fullest[patch.mosaic_name] if patch else 1.0
            parts = self._pieces_of(patch, found[name]) if patch else None
            for inside, (share, labels) in (parts or {(): (1.0, answers.predicted[at])}).items():
                for plot in inside or [len(plots)]:
                    members[group, plot].append(len(image))
                    areas[group, plot] += share * (patch.area or math.nan) if patch else math.nan
                image.append(at)
                extent.append(whole * share)
                predicted.append(labels)
                keys.append((*group, str(inside)))
        # The model may err in another way on tracks and verges than on the crop.
        levels = [*levels_of(keys), numbered(key[-1] == "()" for key in keys)]
        named = {key: (*key[0], [*titles, OUTSIDE][key[1]]) for key in sorted(members)}
        return CutSite(
            Pieces(np.array(image), np.array(extent), predicted, levels),
            {group: members[key] for key, group in named.items()},
            {group: areas[key] for key, group in named.items() if areas[key] > 0},
            self._warnings + self._warnings_of_gaps(areas),
        )

    def _pieces_of(
        self, patch: Patch, found: Prediction
    ) -> dict[tuple[int, ...], tuple[float, Counter[str]]] | None:
        """Give the share of an image, and its objects, that lie in just each set of plots."""
        placed = self._counts.on.get(patch.mosaic_name)
        if not placed or found.boxes is None:
            return None
        pixels = placed.divided(patch.mosaic.windows.cell(*patch.place), _valid_in(patch))
        shares = {inside: own / sum(pixels.values()) for inside, own in pixels.items()} or {(): 1.0}
        plots_of = defaultdict(list)
        for row, plot in sorted(placed.members(found.boxes)):
            plots_of[row].append(plot)
        labels = defaultdict[tuple[int, ...], Counter[str]](Counter)
        for row, label in enumerate(found.labels):
            labels[tuple(plots_of[row])][label] += 1
        # A centre may lie just past the edge of its patch's cell.
        return {inside: (shares.get(inside, 1e-6), labels[inside]) for inside in [*shares, *labels]}

    def _warnings_of_gaps(self, areas: Mapping[tuple[Group, int], float]) -> list[str]:
        from dg_keras.geo.plots import FULL_COVERAGE

        plots = self._counts.plots.each
        imaged = [(plots[at], area) for (_, at), area in areas.items() if at < len(plots)]
        seen = {plot for plot, _ in imaged}
        unseen = [plot.name for plot in plots if plot.area and plot not in seen]
        partial = [plot.name for plot, area in imaged if area < FULL_COVERAGE * plot.area]
        faults = {
            "No image has data for {}, such as {}. Such a plot gets no row.": unseen,
            "The images show only a part of {}, such as {}. The figures are of that part.": partial,
        }
        return [
            text.format(counted(len(own), "plot"), own[0]) for text, own in faults.items() if own
        ]


def _valid_in(patch: Patch) -> np.ndarray:
    """Tell which pixels of a patch's cell hold data. Only one with a gap is read for that."""
    left, top, right, bottom = cell = patch.mosaic.windows.cell(*patch.place)
    if patch.filled == (right - left) * (bottom - top):
        return np.ones((1, 1), bool)
    with patch.mosaic.raster() as raster:
        return raster.read(cell)[1]
