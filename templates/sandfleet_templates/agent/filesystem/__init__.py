"""Lists, changes, searches and watches files, each time in a child process that has the user's rights."""
