"""The earlier name of `zcbed.testing.vhost`, which users' tests import."""

from zcbed.testing.vhost import *  # noqa: F403
