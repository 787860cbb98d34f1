"""The running guest's kernel, users and drives, and the calls that read or change them."""
