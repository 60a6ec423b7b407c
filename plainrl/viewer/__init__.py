"""The page of `plainrl view`. Its HTML, CSS and JavaScript are in page/, and have no build step."""
