from banditlib.cli import main

raise SystemExit(main())
