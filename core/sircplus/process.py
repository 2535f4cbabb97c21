"""This process's share of the machine."""

import joblib
from PIL import Image
from threadpoolctl import threadpool_limits


def available_cores() -> int:
    """Cores that this process may use, within its affinity and its container's CPU quota."""
    return int(joblib.cpu_count())


def claim_process() -> None:
    """Process-wide settings for a process that does nothing but classify."""
    threadpool_limits(1, user_api="blas")  # images are spread over the cores already
    Image.MAX_IMAGE_PIXELS = None  # the decoder applies its own, configurable limit
