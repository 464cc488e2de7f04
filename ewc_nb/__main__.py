from ewc_nb.cli import main

raise SystemExit(main())
