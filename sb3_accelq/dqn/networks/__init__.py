"""The torch modules of the policies."""
