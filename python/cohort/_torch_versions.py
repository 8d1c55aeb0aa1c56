"""The versions of PyTorch that the backend is built and tested on."""

import re
import warnings

OLDEST, NEWEST = (2, 9), (2, 14)


def check_version(version: str) -> None:
    """Refuses an older one. A newer one may work, so it gets a warning."""
    number = tuple(map(int, re.findall(r"\d+", version)[:2]))
    supported = "the cohort backend supports PyTorch {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    without = 'enable("track") and Tracker need no backend'
    if number < OLDEST:
        raise ImportError(f"{supported}, and this is {version}; upgrade PyTorch. {without}")
    if number > NEWEST:
        warnings.warn(
            f"{supported}, and has not been tested on {version}; if it fails, upgrade Cohort. "
            + without,
            RuntimeWarning,
            stacklevel=2,
        )
