"""The HTML page that `hpcseq report` writes."""
