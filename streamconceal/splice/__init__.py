"""Selection, re-encoding and splicing of damaged spans."""
