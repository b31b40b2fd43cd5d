"""The logger ``videoarray``, which tells of scans, retries and caches. It is silent unless configured."""

import logging

LOG = logging.getLogger("videoarray")
LOG.addHandler(logging.NullHandler())
