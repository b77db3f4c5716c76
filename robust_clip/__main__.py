"""`python -m robust_clip COMMAND`."""

from robust_clip.cli.main import main

if __name__ == "__main__":
    main()
