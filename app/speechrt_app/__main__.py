import sys

from speechrt_app.cli import main

sys.exit(main())
