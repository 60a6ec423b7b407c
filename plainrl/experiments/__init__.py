"""Read, group, compare and plot runs, for `plainrl sweep`, `plainrl plot` and `plainrl.curves`."""
