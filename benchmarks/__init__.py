"""Entry points for `plainrl sweep` and `plainrl plot`. measure/ has the measurements that docs/ reports."""
