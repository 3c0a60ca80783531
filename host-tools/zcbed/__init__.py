"""A testbed for the MSG_ZEROCOPY and vhost-net zerocopy contract."""
