"""Describes a dependency that the light install omits."""

LIGHT_VERSION_LABEL = "+light"


def describe_missing_dependency(feature: str, error: ModuleNotFoundError) -> str | None:
    """Return the error message for `feature` if the light install is the cause of `error`, and otherwise None."""
    from importlib.metadata import version  # slow to import

    if not version("lowtide").endswith(LIGHT_VERSION_LABEL):
        return None
    return (
        f"{feature} needs the full install: this is the light one, which has no {error.name}. "
        "In Lowtide's source directory: pip install ."
    )
