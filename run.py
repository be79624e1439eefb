"""The same entry point as the `bodhi-exp` command. `main` calls `@hydra.main`."""

from bodhi_exp.app.main import main

if __name__ == "__main__":
    main()
