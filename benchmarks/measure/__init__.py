"""The measurements that docs/ reports."""
