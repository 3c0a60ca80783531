import sys

from zcbed.cli.main import main

sys.exit(main())
