"""The empty file system of a VM's writable disk, laid out so that a guest can grow it while mounted."""

# The features are spelled out, since the host's mke2fs.conf may ask for some that the guest lacks. The
# journal lets the disk of a snapshot open without its memory. Nothing is zeroed, so the file stays sparse.
# With meta_bg it grows without space set aside for that. The kernel grows none that has sparse_super2.
_OPTIONS = (
    *("-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0"),
    *("-O", "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,large_file"),
    *("-O", "huge_file,dir_nlink,extra_isize,uninit_bg,meta_bg"),
    *("-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0"),
)
_BLOCKS_PER_MIB, _INODES_PER_MIB = 256, 128
_INODE_TABLES = 32  # take this part of a group
_SMALL = 256  # MiB


def mke2fs_arguments(file: str, size: int) -> list[str]:
    """For `size` MiB.

    Each block group that is added gets as many inodes as the first. So inodes are counted for whole groups,
    and a small disk has small groups.
    """
    group = 64 if size < _SMALL else 128  # MiB
    if size % group <= group // _INODE_TABLES:  # a last group that would hold no data
        size -= size % group
    inodes = -(-size // group) * group * _INODES_PER_MIB
    return [*_OPTIONS, "-g", str(group * _BLOCKS_PER_MIB), "-N", str(inodes), file, f"{size}M"]
