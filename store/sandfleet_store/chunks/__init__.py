"""Stores files as content-addressed chunks, so that what they have in common is stored and moved once.

`cutting` finds a file's chunks, and a `ChunkList` says where each belongs. Chunks are stored several to an
object, in a `pack`. `ChunkStore` uploads those that a tenant does not have yet, and `ChunkReader` fetches
any of them. docs/internals/storage.md has the formats.
"""
