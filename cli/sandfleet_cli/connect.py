"""The client that the commands use."""

import os
import sys

from sandfleet import Client
from sandfleet.models.local import config

from .ci_origin import untrusted_origin
from .embedded import layout
from .installation import has_whole_product


def client_for_new_work() -> Client:
    """An embedded fleet whose disk has filled could still accept a job, only to stop before running it."""
    if sys.platform == "linux" and not config.setting("url") and has_whole_product():
        layout.check_free_space(config.home())
    return Client(untrusted=untrusted_origin(os.environ))
