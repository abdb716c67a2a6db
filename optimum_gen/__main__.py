import sys

from optimum_gen.cli.main import main

sys.exit(main())
