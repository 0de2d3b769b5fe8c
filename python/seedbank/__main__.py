import sys

from seedbank._cli import main

sys.exit(main())
