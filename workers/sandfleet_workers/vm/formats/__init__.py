"""The files that hold a guest's memory and disk: sparse files, page layers and qcow2."""
