"""From a recipe to wired parts."""
