"""The entry point. The recipe is in another module, since worker processes cannot import a package's `__main__`."""

from training.recipe import main

main()
