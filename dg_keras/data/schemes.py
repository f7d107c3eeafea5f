"""The names of the split schemes that any data set has, and of the folds that they give."""

ID_SCHEME, OOD_SCHEME = "mixed-to-test", "official_with_subsampled_test"
GAP_SCHEMES = (ID_SCHEME, OOD_SCHEME)
"""They test on the same images. The first trains on other images of the test domains too."""
ORACLE_SPLIT = "oracle_val"


def gap_scheme_named(name: str | None) -> str | None:
    """Spell a scheme as `GAP_SCHEMES` does, or give None for any other."""
    wanted = (name or "").strip().casefold().replace("-", "_")
    return next((scheme for scheme in GAP_SCHEMES if scheme.replace("-", "_") == wanted), None)


def fold_name(unseen: str, scheme: str) -> str:
    """Name the fold of a study that draws a scheme for one unseen domain."""
    return f"{unseen}, {scheme}"


def scheme_of(fold: str) -> str:
    """Give the scheme in a name from `fold_name`. Any other fold stands for itself."""
    last = fold.rpartition(", ")[2]
    return last if last in GAP_SCHEMES else fold
