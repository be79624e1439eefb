"""The same entry point as the `bodhi-exp` command."""

from bodhi_exp.app.main import main

if __name__ == "__main__":
    main()
