import sys

from nestc.cli import main

sys.exit(main())
