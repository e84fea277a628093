from nodestage.cli import main

raise SystemExit(main())
