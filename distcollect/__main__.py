import sys

from distcollect.cli import main

sys.exit(main())
