from videoarray._apps.cli import main

raise SystemExit(main())
