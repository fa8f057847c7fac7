"""`python -m hpcseq`, which is the same as the `hpcseq` command."""

from hpcseq.cli.main import main

main()
