"""A testbed for the MSG_ZEROCOPY and vhost-net zerocopy contract.

PYTEST_DONT_REWRITE: the command imports the package before pytest could rewrite its asserts.
"""
