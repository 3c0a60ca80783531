pytest_plugins = ["zcbed.plugin"]

# `pytest --kernel PATH` can miss pytest.ini, because pytest looks for it around PATH.
collect_ignore = ["host-tools"]
