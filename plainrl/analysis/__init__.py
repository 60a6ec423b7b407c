"""The parts of `plainrl eval` and `plainrl analyze` that do not depend on a script."""
