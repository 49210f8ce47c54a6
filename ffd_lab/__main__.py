from ffd_lab.cli import main

raise SystemExit(main())
