import sys

from _seedbank_command import main

sys.exit(main())
