"""Tell the caller what a transfer leaves out on purpose. The command line prints these as notices."""

import functools
import logging

LOG = logging.getLogger("sandfleet.transfer")


def left_out(message: str) -> None:
    LOG.warning("%s", message)


# The jobs of a batch read the same inputs again and again.
left_out_once = functools.lru_cache(1024)(left_out)
