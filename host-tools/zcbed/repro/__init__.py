"""The TOCTTOU and tcpdump scenarios, for `zcbed repro` and for the suite alike."""
