"""`python -m sircplus_cli`"""

from sircplus_cli.main import main

if __name__ == "__main__":
    main()
