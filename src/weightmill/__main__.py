import sys

from weightmill.cli.main import main

sys.exit(main())
