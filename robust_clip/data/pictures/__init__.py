"""Pictures: their files, how one is decoded, and how many are streamed. Internal."""
