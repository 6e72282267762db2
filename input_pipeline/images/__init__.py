"""The codec alone: from a file's bytes to pixels. It knows no Source and no Transform."""
