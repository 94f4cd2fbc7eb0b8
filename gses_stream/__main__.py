import sys

from gses_stream.cli.main import main

sys.exit(main())
