"""Which row each other row is compared with."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress

from dg_keras.errors import UserError
from dg_keras.report.loose_runs import ORACLE_MARK
from dg_keras.report.rows import Row
from dg_keras.report.run_settings import pairs_of, settings_of
from dg_keras.sweep.row_names import row_named


def choose_baselines(
    rows: Mapping[str, Row], asked: str | None, *, may_lack: bool = False
) -> dict[str, str]:
    """The row that is named, or else the first of ERM, or else the first.

    With `may_lack`, it is no error if no row has the name that is asked for.
    """
    bare = {name.replace(ORACLE_MARK, ""): name for name in rows}
    named = [name for name, row in rows.items() if row.is_baseline]
    if asked:
        with suppress(UserError) if may_lack else nullcontext():
            named = [bare[row_named(asked.replace(ORACLE_MARK, ""), bare)]]
    plain = [name for name, row in rows.items() if row.algo == "erm"]
    baseline = ([*named, *(name for name in plain if name == bare.get("erm")), *plain, *rows])[0]
    baselines = {name: baseline for name in rows if name != baseline}
    if not named and not any(row.plan for row in rows.values()):
        # Separate runs have no design, so a method's own ERM is known only by its settings.
        for name in baselines.keys() - plain:
            fitting = [erm for erm in plain if _has_settings_of(rows[name], rows[erm])]
            if len(fitting) == 1:
                baselines[name] = fitting[0]
    return baselines


def _has_settings_of(row: Row, erm: Row) -> bool:
    pairs = pairs_of(row.first_trials, erm.first_trials)
    return all(settings_of(theirs).items() <= settings_of(ours).items() for ours, theirs in pairs)
